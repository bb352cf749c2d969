"""Letting only one thread of a rank communicate at a time. Importing this module starts MPI.

Queueing the threads would not do: each rank would serve them in an order of its own.
"""

import os
import threading
from collections.abc import Callable, Mapping
from typing import NoReturn

from mpi4py import MPI

from shardwise.dist.guard.report import format_ranks, ranks_by_value

_REMEDY = (
    "Only one thread at a time may communicate, as saving, reading a sharded value and most ops do; "
    "wait for one to finish, as with join(), before another goes on"
)


class ThreadLock:
    """Held by the thread that is in a collective. Between collectives any thread may take over."""

    def __init__(self, fail: Callable[[Exception], NoReturn]) -> None:
        self._fail, self._lock, self._holder = fail, threading.RLock(), threading.get_ident()
        self._depth = 0  # of the holder's `with` blocks
        self._is_forked, self._allows_any_thread = False, MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))

    def require_usable(self) -> None:
        """Raise if this thread may not begin a collective."""
        if self._depth and self._holder == threading.get_ident():
            raise RuntimeError(
                "a collective began within another, as from a signal handler; let the handler only set a flag, "
                "or use sw.StopSignal"
            )
        if self._is_forked:
            raise RuntimeError(
                "a process that a rank has forked is no part of the job, and cannot run its collectives; "
                "give it NumPy arrays, or start it with multiprocessing's 'spawn', so that it runs alone"
            )
        if not self._allows_any_thread and not MPI.Is_thread_main():
            raise RuntimeError(
                f"thread {threading.current_thread().name!r} cannot run a collective, since MPI's thread level allows "
                f"only the thread that started it; use that one, or set MPI4PY_RC_THREAD_LEVEL=serialized"
            )

    def acquire(self, timeout: float) -> bool:
        """Wait for the lock, as a thread that is stopping the job does. Returns whether it got it."""
        if is_acquired := self._lock.acquire(timeout=timeout):
            self._holder = threading.get_ident()
        return is_acquired

    def __enter__(self) -> None:
        # This stops the job instead of raising, since on another rank the other thread may have come second.
        if self._lock.acquire(False):  # inlined, since a call of `acquire` would add to every collective
            self._holder = threading.get_ident()
            self._depth += 1
        else:
            own = threading.current_thread().name
            other = next((thread.name for thread in threading.enumerate() if thread.ident == self._holder), "unknown")
            self._fail(
                RuntimeError(f"thread {own!r} uses the job while thread {other!r} is in a collective. {_REMEDY}")
            )

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        self._lock.release()


def different_threads(threads: Mapping[int, str]) -> RuntimeError:
    """The error for ranks that are in different collectives, from the threads of these names."""
    ranks = sorted(ranks_by_value(threads).items())
    listing = " and ".join(f"thread {name!r} on {format_ranks(own)}" for name, own in ranks)
    return RuntimeError(f"the ranks run different collectives, from different threads: {listing}. {_REMEDY}")
