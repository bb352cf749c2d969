"""Writing a save's files in a thread, and letting it take effect without the program's help.

The thread runs no collective, which could come between those of the training in another order on each rank. Instead
each rank leaves a receipt in the folder, and rank 0's thread commits once it has seen them all. Nothing but promptness
depends on receipts: a rank that fails leaves none, and the collectives that finish the save end rank 0's looking.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise._training.checkpoint import manifest
from shardwise.dist.runtime.world import get_rank, get_world_size

Files = dict[str, Any]  # the "bytes" and "sha256" of each, by name

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 2.0


class Receipts:
    """A receipt is an empty file, whose name says it all. So it is never seen in part, and one listing reads all."""

    def __init__(self, folder: Path, number: int, token: str) -> None:
        self._folder, self._number, self._token = folder, number, token
        self.rank, self.ranks = get_rank(), get_world_size()

    def leave(self, files: Files) -> None:
        (about,) = files.values() or [{"bytes": 0, "sha256": "0"}]
        name = f"save-{self._number:06d}-rank-{self.rank:05d}-{self._token}-{about['bytes']}-{about['sha256']}.written"
        with suppress(OSError):
            (self._folder / name).touch()

    def of_the_others(self) -> Files | None:
        """The files of all ranks but the first, or None if a receipt is missing."""
        try:
            matches = map(manifest.RECEIPT_NAME.fullmatch, os.listdir(self._folder) if self.ranks > 1 else [])
        except OSError:
            return None
        found = {int(match["rank"]): match for match in matches if match and match["token"] == self._token}
        if len(found) < self.ranks - 1:
            return None
        return {
            manifest.shard_name(self._number, rank): {"bytes": int(match["bytes"]), "sha256": match["sha256"]}
            for rank, match in sorted(found.items())
            if int(match["bytes"])
        }


class Background:
    """Starts a thread that calls `write`, and on rank 0 then `commit` with the files of all ranks."""

    def __init__(self, write: Callable[[], Files], commit: Callable[[Files], None] | None, receipts: Receipts) -> None:
        self._receipts, self._stopping = receipts, threading.Event()
        self._written: Future[Files] = Future()
        self._committed: Future[bool] = Future()
        # One that may wait for other ranks must not keep Python from the exit hook that ends its waiting.
        self._thread = threading.Thread(None, self._run, "shardwise-save", (write, commit), daemon=receipts.ranks > 1)
        self._thread.start()

    def await_writing(self) -> None:
        self._written.exception()

    def written(self) -> Files:
        """This rank's file, once it is on the disk. Raises what the writing did."""
        return self._written.result()

    def has_committed(self) -> bool:
        """End the thread, and tell whether the save has taken effect already. Raises what committing did."""
        self.stop()
        return self._committed.result()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self, write: Callable[[], Files], commit: Callable[[Files], None] | None) -> None:
        try:
            files = write()
            if commit is None:
                self._receipts.leave(files)  # before the result, after which rank 0 may tidy the folder
            self._written.set_result(files)
            self._committed.set_result(commit is not None and self._commit_when_all_have_written(commit, files))
        except BaseException as error:
            (self._committed if self._written.done() else self._written).set_exception(error)
            # It is raised only later, and the job may be killed before that.
            with suppress(OSError, ValueError, AttributeError):  # the stream may be on the disk that is full
                sys.stderr.write(
                    f"shardwise: a save with wait=False has failed on rank {self._receipts.rank}: {error}\n"
                )
                sys.stderr.flush()

    def _commit_when_all_have_written(self, commit: Callable[[Files], None], own: Files) -> bool:
        pause = _SHORTEST_PAUSE_SECONDS
        while (others := self._receipts.of_the_others()) is None:
            if self._stopping.wait(pause):
                return False
            pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)
        commit(own | others)
        return True
