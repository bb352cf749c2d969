"""Saving. Each rank writes a file under a name that no earlier save has; then one manifest replaces the other."""

import os
from pathlib import Path
from typing import Any

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.claim import Claim
from shardwise._training.checkpoint.contents import Contents, joined_entries
from shardwise._training.checkpoint.files import make_folder, safetensors_bytes, write_durably
from shardwise._training.checkpoint.phases import Phases
from shardwise.dist.runtime.world import current_transport, get_rank


def save_state_dict(state: Any, path: str | os.PathLike[str]) -> None:
    """Write `state` to the folder `path`, which all ranks must share.

    `state` is nested dicts of tensors, JSON values and objects that have a `state_dict`, as in
    `{"model": model, "optimizer": optimizer}`; or one such object. Values that differ by rank are kept by rank.

    Every rank of the job calls it, with the same keys, and writes only its own shards. If it fails, is killed or meets
    another job's save, a checkpoint that was there stays whole; an error is raised on all ranks.
    """
    if not current_transport.get().is_real:
        return
    phases = Phases("save_state_dict", path)
    save = _Save(Contents(state, path, phases), Path(path))
    try:
        (number, *_) = phases.run(save.prepare)
        reports = phases.run(lambda: save.write(number))
        phases.run(lambda: save.commit(reports))
    except Exception:
        phases.run(save.release)
        raise
    else:
        phases.run(save.release)
    finally:
        save.release()  # after an interrupt too, or the lock would refuse this job's next save


class _Save:
    def __init__(self, contents: Contents, folder: Path) -> None:
        self._contents, self._folder = contents, folder
        self._claim: Claim | None = None  # on rank 0

    def prepare(self) -> int | None:
        """On rank 0, the number of this save."""
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError("a checkpoint is a folder, but this is a file; `shardwise export` writes single files")
        make_folder(self._folder)  # on every rank, since an NFS client may remember that the folder was missing
        if get_rank():
            return None
        self._claim = Claim(self._folder)
        self._claim.clear()
        return self._claim.number

    def write(self, number: int) -> dict[str, Any]:
        """Write this rank's file, and return its part of the manifest."""
        name = f"save-{number:06d}-rank-{get_rank():05d}.safetensors"
        entries, blocks = self._contents.share(name)
        files = {name: write_durably(self._folder / name, safetensors_bytes(blocks))} if blocks else {}
        return {"files": files, "entries": entries}

    def commit(self, reports: list[dict[str, Any]]) -> None:
        if self._claim is None:
            return
        files = {name: about for report in reports for name, about in report["files"].items()}
        if unseen := files.keys() - {*os.listdir(self._folder)}:
            self._claim.require_held()
            raise FileNotFoundError(f"{min(unseen)!r} cannot be seen; all ranks must share the folder's file system")
        entries = joined_entries([report["entries"] for report in reports])
        self._claim.commit(manifest.encoded(files, entries))

    def release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()
