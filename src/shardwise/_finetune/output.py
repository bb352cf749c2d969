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
from shardwise.models._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, COMPANIONS, CONFIG
from shardwise.models._saving import MODEL_FILE
from shardwise.scripting._files import can_make_folder

RECORD, ADAPTER_FOLDER = "finetune.json", "adapter"
_FORMAT = {"format": "shardwise-finetune", "version": 1}
_CONFIGS = (CONFIG, ADAPTER_CONFIG)  # by which a loader takes the folder for a model or an adapter
_RESULT_NAMES = {*_CONFIGS, ADAPTER_WEIGHTS, *COMPANIONS}


def is_run(folder: Path) -> bool:
    return _record_in(folder) is not None


def is_unfinished(folder: Path) -> bool:
    """Whether a run has trained there since the result, if there is one, was written."""
    return not (_record_in(folder) or {}).get("finished", True)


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
        self.record, has_checkpoint = self.on_rank_0(lambda: self._inspect(inputs, resume, overwrite))
        self.resumes = resume and has_checkpoint

    def claim(self, **facts: Any) -> None:
        """Begin a new run, with `facts` in its record. An earlier result stays until there is a new one."""
        self.record = {**_FORMAT, **facts, "finished": False, "result": self.record.get("result", [])}
        self.on_rank_0(self._claim)

    def reopen(self) -> None:
        """Record that a resumed run trains on, so that any result is no longer its last."""
        self.record["finished"] = False
        self.on_rank_0(self._write_record)

    def publish(self, save: Callable[[Path], None]) -> None:
        """Replace the result by what `save`, which all ranks call, writes to the folder that it is given."""
        self.on_rank_0(lambda: _remove(self._draft))
        save(self._draft)
        self.on_rank_0(self._move_in)

    def on_rank_0(self, work: Callable[[], Any]) -> Any:
        """What `work` returns there, or its error, on every rank."""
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
            if record.get("finished", True):
                raise ValueError("it holds a result, and no checkpoint to resume from; add --overwrite to replace it")
            if not resume:
                raise ValueError("it holds an earlier run's result; add --resume or --overwrite to replace it")
        self._require_no_other_files(record.get("result", []))
        return record, has_checkpoint

    def _require_no_other_files(self, own: list[str]) -> None:
        """A file with a name that a result can have would be overwritten, or be read as a part of the result."""
        for name in _result_files(self.folder):
            if name not in own:
                raise ValueError(f"this command did not write {name!r}, and a result needs that name; move it away")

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
        self._require_no_other_files(self.record["result"])  # which may have come during the run
        old, new = _result_files(self.folder), _result_files(self._draft)
        self._write_record(result=sorted({*old, *new}), finished=False)
        for name in sorted(old, key=lambda name: Path(name).name not in _CONFIGS):
            (self.folder / name).unlink()
            for parent in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # it has other files
                    (self.folder / parent).rmdir()
        for name in sorted(new, key=lambda name: Path(name).name in _CONFIGS):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._draft / name).replace(self.folder / name)
        _remove(self._draft)
        for parent in {(self.folder / name).parent for name in new}:
            sync_folder(parent)
        self._write_record(result=new, finished=True)

    def _write_record(self, **changes: Any) -> None:
        self.record |= changes
        replace_atomically(self.folder / RECORD, [json.dumps(self.record, indent=2).encode() + b"\n"])


def _result_files(folder: Path) -> list[str]:
    """The paths within `folder` of all that is named like a part of a result, whoever wrote it."""
    found = []
    for root in (folder, folder / ADAPTER_FOLDER):
        if root.is_dir():
            found += [path for path in root.iterdir() if path.name in _RESULT_NAMES or MODEL_FILE.fullmatch(path.name)]
            found += root.glob("additional_chat_templates/*.jinja")
        elif os.path.lexists(root):
            found.append(root)
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
