"""Ending the whole job when one rank raises or leaves."""

import atexit
import contextlib
import functools
import os
import reprlib
import sys
import threading
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from shardwise.dist.guard.report import Status
from shardwise.dist.guard.sites import user_line
from shardwise.dist.runtime.process import this_process

if TYPE_CHECKING:  # importing it starts MPI
    from shardwise.dist.guard.watchdog import Watchdog


def install_exit_hooks(watchdog: "Watchdog") -> None:
    """Make an uncaught exception stop the job, and an exit too if other ranks wait for this one."""
    show, exit_normally, exit_at_once, process = sys.excepthook, sys.exit, os._exit, os.getpid()
    exit_status, has_failed = Status("has exited"), False

    def stop_the_job(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if os.getpid() != process:
            return show(kind, error, traceback)
        watchdog.aborter.fail(error, lambda: show(kind, error, traceback))

    def leave() -> None:
        if os.getpid() == process:  # a forked child is no rank
            watchdog.leave(exit_status)
            this_process.finish_saving()  # only now can its collectives meet no others

    def note(call: str, status: Any) -> None:  # by the time of `atexit`, the caller is no longer known
        nonlocal exit_status, has_failed
        exit_status = Status(f"has exited, by {call}({'' if status is None else reprlib.repr(status)})", user_line())
        has_failed = bool(status) and threading.current_thread() is threading.main_thread()

    @functools.wraps(exit_normally)
    def note_and_exit(status: Any = None, /) -> NoReturn:
        note("sys.exit", status)
        exit_normally(status)

    @functools.wraps(exit_at_once)
    def leave_and_exit(status: int) -> NoReturn:
        if status == 0:  # for which a launcher would kill the other ranks, and then report success
            note("os._exit", status)
            leave()
        exit_at_once(status)

    sys.excepthook, sys.exit, os._exit = stop_the_job, note_and_exit, leave_and_exit
    atexit.register(leave)
    watchdog.before_finalizing(leave)
    # `atexit` runs only after the other threads have ended, which a failure should not wait for.
    threading._register_atexit(lambda: leave() if has_failed else None)  # type: ignore[attr-defined]


def flush_output() -> None:
    """Flush what has been printed, before an exit that skips Python's own clean-up."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
            stream.flush()
