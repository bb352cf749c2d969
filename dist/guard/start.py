"""Watching the wait for the other ranks to join the job. MPI is not up yet, so each rank judges by itself."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NoReturn

from shardwise.dist.guard.exits import flush_output
from shardwise.dist.guard.report import format_ranks
from shardwise.dist.guard.settings import NOTICE_SECONDS, START_TIMEOUT_SECONDS
from shardwise.dist.runtime import keeper, launchers, node

_POLL_SECONDS = 1
_POLLS_UNTIL_GONE = 3  # a rank that is missing only for a moment has yet to be launched
_REMEDY = "Every rank must import Shardwise, before any long work or early exit."


@contextlib.contextmanager
def watch_startup() -> Iterator[None]:
    """While the block waits, without the GIL, say what for; and end the job if a rank is gone or never comes."""
    started = threading.Event()
    watcher = threading.Thread(target=_watch, args=[started], name="shardwise-start", daemon=True)
    watcher.start()
    try:
        with _interruptible():
            yield
    finally:
        started.set()
        watcher.join()


def _watch(started: threading.Event) -> None:
    rank, start, has_spoken = launchers.own_rank(), time.monotonic(), False
    who = "a rank" if rank is None else f"rank {rank}"
    recent: deque[node.LocalRanks | None] = deque(maxlen=_POLLS_UNTIL_GONE)
    while not started.wait(_POLL_SECONDS):
        waited = time.monotonic() - start
        waiting = f"{who} has waited {waited:.0f} s for all ranks to import Shardwise"
        recent.append(local := node.missing_ranks())
        if local and recent.count(local) == _POLLS_UNTIL_GONE:
            _end(f"{_absent(local)} exited without importing Shardwise, which ends the job\n{_REMEDY}")
        if waited >= START_TIMEOUT_SECONDS:
            slow = "If the others are only slow to start, raise SHARDWISE_TIMEOUT, or set it to 0 for no limit."
            _end(f"{waiting}, which ends the job\n{_REMEDY} {slow}")
        if waited >= NOTICE_SECONDS and not has_spoken:
            _say(f"{waiting}, without which MPI cannot start")
            has_spoken = True


def _absent(local: node.LocalRanks) -> str:
    everyone = {*range(launchers.ranks_started())}
    if local.started == len(everyone) and local.running < everyone:  # the whole job is on this machine
        return format_ranks(everyone - local.running)
    return f"{local.started - len(local.running)} of the {local.started} ranks on {socket.gethostname()}"


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"shardwise: {message}\n".encode())  # in one write, since several ranks may speak at once


def _end(message: str) -> NoReturn:
    flush_output()
    _say(message)
    keeper.note_ending(1)
    if os.environ.get("MPI_LOCALNRANKS") not in (None, os.environ.get("PMI_SIZE")):
        os.kill(os.getpid(), signal.SIGKILL)  # Hydra ends the ranks of other machines only for a death by signal
    os._exit(1)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Python would put Ctrl-C off until MPI has started."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if is_deferred := in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_deferred:
            signal.signal(signal.SIGINT, signal.default_int_handler)
