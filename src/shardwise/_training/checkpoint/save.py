"""Saving. Each rank writes a file under a name that no earlier save has; then one manifest replaces the other."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.background import Background, Files, Receipts
from shardwise._training.checkpoint.claim import Claim
from shardwise._training.checkpoint.contents import Contents, joined_entries
from shardwise._training.checkpoint.files import Block, make_folder, safetensors_bytes, write_durably
from shardwise._training.checkpoint.pending import SaveHandle, finish_pending
from shardwise._training.checkpoint.phases import Phases
from shardwise._training.checkpoint.snapshot import Snapshot
from shardwise.dist.runtime.world import current_transport, get_rank


@overload
def save_state_dict(state: Any, path: str | os.PathLike[str], *, wait: Literal[True] = True) -> None: ...
@overload
def save_state_dict(state: Any, path: str | os.PathLike[str], *, wait: Literal[False]) -> SaveHandle: ...
@overload
def save_state_dict(state: Any, path: str | os.PathLike[str], *, wait: bool) -> SaveHandle | None: ...
def save_state_dict(state: Any, path: str | os.PathLike[str], *, wait: bool = True) -> SaveHandle | None:
    """Write `state` to the folder `path`, which all ranks must share.

    `state` is nested dicts of tensors, JSON values and objects that have a `state_dict`, as in
    `{"model": model, "optimizer": optimizer}`; or one such object. Values that differ by rank are kept by rank.

    Every rank of the job calls it, with the same keys, and writes only its own shards. If it fails, is killed or meets
    another job's save, a checkpoint that was there stays whole; an error is raised on all ranks.

    With `wait=False` it copies the shards and returns a `SaveHandle`, and a thread writes them while training goes on.
    The handle's `wait`, or else the next save or load or the end of the program, waits for that and raises its error.
    """
    if not current_transport.get().is_real:
        return None if wait else SaveHandle(None)
    try:
        finish_pending()
    except Exception as error:
        _Save(state, path, wait=True).finish()  # the error may end the job, which would lose this state too
        error.add_note(f"That save was begun earlier. The present one, to {os.fspath(path)!r}, has been made.")
        raise
    save = _Save(state, path, wait=bool(wait))
    if not wait:
        return SaveHandle(save)
    save.finish()
    return None


class _Save:
    """Its making and `finish` communicate. In between, a thread may do the writing, which does not."""

    def __init__(self, state: Any, path: Any, wait: bool) -> None:
        self._phases = phases = Phases("save_state_dict", path, "" if wait else ", wait=False")
        contents = Contents(state, path, wait, phases)
        self._folder = Path(path) if wait else Path(path).absolute()  # the program may change its directory meanwhile
        self._claim: Claim | None = None  # on rank 0
        self._blocks: dict[str, Block] = {}
        self._snapshot: Snapshot | None = None
        self._background: Background | None = None
        with self._released_on_failure():
            (number, token), *_ = phases.run(self._prepare)
            self._name = manifest.shard_name(number, get_rank())
            shares = phases.run(lambda: self._take_share(contents, copies=not wait))
            self._shares: list[dict[str, Any]] = shares if self._claim else []
            if not wait:
                phases.run(lambda: self._start(Receipts(self._folder, number, token)))

    def await_writing(self) -> None:
        if self._background is not None:
            self._background.await_writing()

    def finish(self) -> None:
        with self._released_on_failure():
            written = self._phases.run(self._write if self._background is None else self._background.written)
            self._phases.run(lambda: self._conclude({name: own[name] for own in written for name in own}))

    def _prepare(self) -> tuple[int, str] | None:
        """On rank 0, the number of this save, and a token that tells it from a cancelled one of the same number."""
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError("a checkpoint is a folder, but this is a file; `shardwise export` writes single files")
        make_folder(self._folder)  # on every rank, since an NFS client may remember that the folder was missing
        if get_rank():
            return None
        self._claim = Claim(self._folder)
        self._claim.clear()
        return self._claim.number, secrets.token_hex(8)

    def _take_share(self, contents: Contents, copies: bool) -> dict[str, Any]:
        """Returns this rank's part of the manifest's entries."""
        entries, self._blocks = contents.share(self._name)
        if copies:
            self._snapshot = Snapshot(self._blocks)
            self._blocks = self._snapshot.blocks
        return entries

    def _start(self, receipts: Receipts) -> None:
        self._background = Background(self._write, self._commit if self._claim else None, receipts)

    def _write(self) -> Files:
        blocks, snapshot, self._blocks, self._snapshot = self._blocks, self._snapshot, {}, None
        files = {self._name: write_durably(self._folder / self._name, safetensors_bytes(blocks))} if blocks else {}
        if snapshot is not None:
            snapshot.give_back()
        return files

    def _conclude(self, files: Files) -> None:
        if self._background is None or not self._background.has_committed():
            self._commit(files)

    def _commit(self, files: Files) -> None:
        if self._claim is None:
            return
        if unseen := files.keys() - {*os.listdir(self._folder)}:
            self._claim.require_held()
            raise FileNotFoundError(f"{min(unseen)!r} cannot be seen; all ranks must share the folder's file system")
        self._claim.commit(manifest.encoded(files, joined_entries(self._shares)))
        self._drop_claim()  # here, so that deleting the old files is a thread's work too

    @contextmanager
    def _released_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._phases.run(self._release)
            raise
        except BaseException:
            self._release()  # after an interrupt too, or the lock would refuse this job's next save
            raise

    def _release(self) -> None:
        if self._background is not None:
            self._background.stop()
        self._drop_claim()

    def _drop_claim(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()
