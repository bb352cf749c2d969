"""The save that has been begun and not yet waited for. There is at most one, and it is the same on all ranks."""

import atexit
import os
import sys
from typing import Protocol

from shardwise.dist.guard.exits import flush_output
from shardwise.dist.runtime.process import this_process
from shardwise.dist.runtime.world import get_world_size

_pending: list["SaveHandle"] = []


class Unfinished(Protocol):
    def await_writing(self) -> None:
        """Return once this rank's writing has ended, well or badly."""

    def finish(self) -> None:
        """Communicates, and raises on all ranks what has failed on any."""


class SaveHandle:
    """A save that goes on behind the training. `save_state_dict(state, path, wait=False)` returns one."""

    def __init__(self, save: Unfinished | None) -> None:
        self._save = save  # None once it is finished, and in a dry run
        self._error: BaseException | None = None
        if save is not None:
            _pending.append(self)

    def wait(self) -> None:
        """Return once the checkpoint is whole on the disk, or raise the save's error, on all ranks alike.

        Every rank of the job calls it. It communicates, unless the save has been waited for already.
        """
        if (save := self._save) is not None:
            if self not in _pending:
                raise RuntimeError("a forked process cannot wait for its parent's save; call wait() in the parent")
            save.await_writing()  # an interrupt here leaves the save going
            self._save = None
            _pending.remove(self)
            try:
                save.finish()
            except BaseException as error:
                self._error = error
        if self._error is not None:
            raise self._error


def finish_pending() -> None:
    """Wait for the save that is under way, if there is one. Communicates."""
    if _pending:
        _pending[0].wait()


def _finish_at_exit() -> None:
    try:
        finish_pending()
    except Exception as error:
        # Python ignores an exit hook's error, and the job would seem to have succeeded.
        sys.excepthook(type(error), error, error.__traceback__)
        flush_output()
        os._exit(1)


this_process.finish_saving = _finish_at_exit
atexit.register(lambda: _finish_at_exit() if get_world_size() == 1 else None)  # with more ranks, the guard calls it
os.register_at_fork(after_in_child=_pending.clear)
