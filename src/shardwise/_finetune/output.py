"""The folder that a run writes. A record in it says that a run made it, and which of its files are the result."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.files import make_folder, replace_atomically, sync_folder
from shardwise._training.checkpoint.phases import Phases
from shardwise.dist.runtime.world import get_rank
from shardwise.scripting._files import can_make_folder

RECORD = "finetune.json"
_FORMAT = {"format": "shardwise-finetune", "version": 1}
_CONFIGS = ("config.json", "adapter_config.json")  # by which a loader takes the folder for a model or an adapter


def is_run(folder: Path) -> bool:
    return _record_in(folder) is not None


def _record_in(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if (record := json.loads((folder / RECORD).read_bytes())).get("format") == _FORMAT["format"]:
            return record
    return None


class Output:
    """Every rank makes the same calls, and all get the same errors. Nothing is written before `claim`.

    Attributes:
        resumes: Whether the run goes on from a checkpoint.
        record: That of the run in the folder, or empty.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.log, self.checkpoint = folder, folder / "log.jsonl", folder / "checkpoint"
        self._draft, self._phases = folder / "result.draft", Phases("--output", folder)
        self._lock_descriptor: int | None = None
        self.record: dict[str, Any] = {}
        self.resumes = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)

    def check(self, inputs: list[Path], resume: bool, overwrite: bool) -> None:
        """Raises unless the run may write there."""
        self.record, has_checkpoint = self._on_rank_0(lambda: self._inspect(inputs, resume, overwrite))
        self.resumes = resume and has_checkpoint

    def claim(self, **facts: Any) -> None:
        """Begin a new run, with `facts` in its record. An earlier result stays until there is a new one."""
        self.record = {**_FORMAT, **facts, "result": self.record.get("result", [])}
        self._on_rank_0(self._claim)

    def publish(self, save: Callable[[Path], None]) -> None:
        """Replace the result by what `save`, which all ranks call, writes to the folder that it is given."""
        self._on_rank_0(lambda: _remove(self._draft))
        save(self._draft)
        self._on_rank_0(self._move_in)

    def _on_rank_0(self, work: Callable[[], Any]) -> Any:
        return self._phases.run(lambda: None if get_rank() else work())[0]

    def _inspect(self, inputs: list[Path], resume: bool, overwrite: bool) -> tuple[dict[str, Any], bool]:
        if not can_make_folder(self.folder):
            raise ValueError("it is not a folder that you may make or write to; name another")
        if (record := _record_in(self.folder)) is None:
            if self.folder.is_dir() and any(self.folder.iterdir()):
                raise ValueError("this command did not make that folder, and never overwrites one; name a new folder")
            return {}, False
        for own in (self.folder, self.log):
            if any(own.exists() and path.exists() and own.samefile(path) for path in inputs):
                raise ValueError(f"the run would overwrite {str(own)!r}, which it reads; name a new folder")
        self._lock()
        has_checkpoint = (self.checkpoint / manifest.NAME).exists()
        if has_checkpoint and not (resume or overwrite):
            raise ValueError("it holds an earlier run; add --resume to go on with that, or --overwrite to replace it")
        if record.get("result") and not has_checkpoint and not overwrite:
            raise ValueError("it holds a result, and no checkpoint to resume from; add --overwrite to replace it")
        return record, has_checkpoint

    def _lock(self) -> None:
        """On a file system that cannot lock, the checkpoint still has its own protection."""
        self._lock_descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError("another run is writing to it; wait for that to end, or name a new folder") from None
        except OSError:
            pass

    def _claim(self) -> None:
        make_folder(self.folder)
        if self._lock_descriptor is None:
            self._lock()
            if any(self.folder.iterdir()):
                raise ValueError("something else has written to it since this run began; name a new folder")
        _remove(self.checkpoint)
        self._write_record()

    def _move_in(self) -> None:
        """Cut short anywhere, it leaves no config beside a mix of files, and no file that the record does not own."""
        old, new = self.record["result"], sorted(path.name for path in self._draft.iterdir())
        self._write_record(result=sorted({*old, *new}))
        for path in sorted(self.folder.iterdir(), key=lambda path: path.name not in _CONFIGS):
            if path.name in old:
                _remove(path)
        for name in sorted(new, key=lambda name: name in _CONFIGS):
            (self._draft / name).replace(self.folder / name)
        self._draft.rmdir()
        sync_folder(self.folder)
        self._write_record(result=new)

    def _write_record(self, **changes: Any) -> None:
        self.record |= changes
        replace_atomically(self.folder / RECORD, [json.dumps(self.record, indent=2).encode() + b"\n"])


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
