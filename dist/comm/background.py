"""Collectives that run while the rank computes. Importing this module starts MPI.

Most MPI libraries move a non-blocking collective on only within their calls, so a thread keeps testing those in flight.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from mpi4py import MPI

from shardwise.dist.guard.settings import ENABLED, TIMEOUT_SECONDS

_POLL_SECONDS = 0.001  # a link that could empty a socket's buffer sooner has hardware that needs no help
_SPIN_SECONDS = 0.1


class Progress:
    """The requests that are in flight. `on_timeout` ends the job."""

    def __init__(self, on_timeout: Callable[[], NoReturn]) -> None:
        self._on_timeout, self._process = on_timeout, os.getpid()
        self._requests: list[tuple[MPI.Request, Any]] = []  # each with its buffers, which must outlive it
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, request: MPI.Request, buffers: Any) -> Callable[[], None]:
        """Returns the function that waits for `request`."""
        with self._changed:
            self._requests.append((request, buffers))
            self._changed.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._poll, name="shardwise progress", daemon=True)
            self._thread.start()
        return lambda: self._wait(lambda: not request)

    def drain(self) -> None:
        """Wait for them all, as MPI requires before it is finalized."""
        if os.getpid() == self._process:
            self._wait(lambda: not self._requests)

    def _wait(self, is_done: Callable[[], bool]) -> None:
        """It cannot deadlock: a handshake has shown that all ranks began the collective, and each has this thread."""
        start = time.monotonic()
        while not is_done():
            self._test()
            if (waited := time.monotonic() - start) > TIMEOUT_SECONDS and ENABLED:
                self._on_timeout()
            if waited > _SPIN_SECONDS:
                time.sleep(_POLL_SECONDS)

    def _test(self) -> None:
        with self._changed:
            self._requests = [entry for entry in self._requests if not entry[0].Test()]

    def _poll(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._requests)
            with contextlib.suppress(MPI.Exception):  # whoever waits for the request meets it too
                self._test()
            time.sleep(_POLL_SECONDS)
