"""Ending the job with one report, however many ranks and threads want to. Importing this module starts MPI.

A rank that stops the job sends "stop" to all others, which answer with their "status" if they are listening. Of the
ranks that sent "stop", the lowest with an exception prints the report, or else the lowest of all.
"""

import functools
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from posix import _exit  # since the guard replaces `os._exit`
from typing import NamedTuple, NoReturn

from mpi4py import MPI

from shardwise.dist.guard.exits import flush_output
from shardwise.dist.guard.mailbox import Mailbox, Message
from shardwise.dist.guard.report import Cause, Status, first_line, report
from shardwise.dist.guard.sites import user_line
from shardwise.dist.guard.thread_lock import ThreadLock, different_threads
from shardwise.dist.runtime.keeper import note_ending

_GRACE_SECONDS = 1.5  # for the other ranks to say what they are doing


class _Request(NamedTuple):
    cause: Cause
    status: Status
    show: Callable[[], object]  # prints what follows the report
    exit_code: int


class Aborter:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._rank, self._size = mailbox, mailbox.communicator.rank, mailbox.communicator.size
        self.lock = ThreadLock(self.fail_here)
        self._delegated: _Request | None = None  # by a thread that cannot get the lock, to the one that holds it

    def stop(self, cause: Cause, status: Status, show: Callable[[], object] = str, exit_code: int = 1) -> NoReturn:
        """Report, and end the job. Any thread may call it."""
        request, statuses = _Request(cause, status, show, exit_code), {self._rank: status}
        try:
            _prepare_to_stop()
            if self._acquire_or_delegate(request):
                statuses, threads = self._elect_reporter(cause, status)
                if cause != "failure":
                    request = self._blame_threads(request, threads)
            statuses[self._rank] = request.status
            print(report(request.cause, self._rank, statuses, self._size), file=sys.stderr)
            request.show()
            flush_output()
            time.sleep(0.2)  # the launcher drops output that it has not forwarded by the time of the abort
        finally:
            _abort(request.exit_code)

    def fail(self, error: BaseException, show: Callable[[], object]) -> NoReturn:
        """Stop the job for an exception, whose traceback `show` prints."""
        interrupted = isinstance(error, KeyboardInterrupt)
        doing = "was interrupted" if interrupted else f"raised {type(error).__name__}"
        status = Status(doing, user_line(error.__traceback__), error=first_line(error))
        self.stop("failure", status, show, 130 if interrupted else 1)

    def fail_here(self, error: BaseException) -> NoReturn:
        """Stop the job for an exception that must not reach the caller, and print it with the current stack."""
        self.fail(error, functools.partial(_show_with_callers, error, traceback.extract_stack()))

    def poll(self, status: Callable[[], Status]) -> Iterator[Message]:
        """The messages that have arrived. It does not return if another rank or thread is stopping the job."""
        if request := self._delegated:
            self._delegated = None
            self.stop(*request)
        for peer, topic, content in self._mailbox.receive():
            if topic == "stop":
                self._await_abort(status(), peer)
            yield peer, topic, content

    def _acquire_or_delegate(self, request: _Request) -> bool:
        """A thread that holds the lock and waits will stop the job in this one's place. One stuck in MPI will not."""
        if self.lock.acquire(timeout=0):
            return True
        self._delegated = request
        is_acquired = self.lock.acquire(timeout=10 * _GRACE_SECONDS)
        self._delegated = None
        return is_acquired

    def _elect_reporter(self, cause: Cause, status: Status) -> tuple[dict[int, Status], dict[int, str]]:
        """Several ranks may come here at once. They hear of each other, and only the one that is to report returns.

        It gets what each rank is doing, and for those that are in a collective, the name of that thread.
        """
        list(self.poll(lambda: status))
        for peer in {*range(self._size)} - {self._rank}:
            self._mailbox.send(peer, "stop", [cause, status, _thread_name()])
        statuses, causes, threads = {self._rank: status}, {self._rank: cause}, {self._rank: _thread_name()}
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(statuses) < self._size and time.monotonic() < deadline:
            for peer, topic, content in self._mailbox.receive():
                if topic == "stop":
                    causes[peer] = content[0]
                if topic in ("stop", "status"):
                    statuses[peer], threads[peer] = Status(*content[1]), content[2]
            time.sleep(0.005)
        if min(causes, key=lambda rank: (causes[rank] != "failure", rank)) != self._rank:
            self._await_abort(status)
        return statuses, {rank: name for rank, name in threads.items() if statuses[rank].header}

    def _blame_threads(self, request: _Request, threads: dict[int, str]) -> _Request:
        """Two threads that race reach their collectives in another order on each rank, which looks like a mismatch."""
        if threading.active_count() > 1:
            time.sleep(0.2)  # for the one that has lost the race here to arrive
        if self._delegated:
            return self._delegated
        if request.cause in ("mismatch", "cycle") and len({*threads.values()}) > 1:
            return request._replace(cause="failure", show=lambda: traceback.print_exception(different_threads(threads)))
        return request

    def _await_abort(self, status: Status, *askers: int) -> NoReturn:
        """Answer the ranks that are stopping the job. Should the reporter die first, stop it all the same."""
        _prepare_to_stop()
        deadline = time.monotonic() + 10 * _GRACE_SECONDS
        while time.monotonic() < deadline:
            for peer in [*askers, *(peer for peer, topic, _ in self._mailbox.receive() if topic == "stop")]:
                self._mailbox.send(peer, "status", [None, status, _thread_name()])
            askers = ()
            time.sleep(0.005)
        _abort(1)


def _abort(exit_code: int) -> NoReturn:
    """MPICH's abort returns once it has asked the launcher to end the job, and the program must not go on meanwhile."""
    note_ending(exit_code)  # the launcher will kill the ranks, which must not look like a loss
    try:
        MPI.COMM_WORLD.Abort(exit_code)
    finally:
        time.sleep(10 * _GRACE_SECONDS)  # an exit would race with the abort for the job's status
        _exit(exit_code)


def _thread_name() -> str:
    return threading.current_thread().name


def _show_with_callers(error: BaseException, stack: traceback.StackSummary) -> None:
    lines = ["Traceback (most recent call last):\n", *stack.format(), *traceback.format_exception_only(error)]
    print(*lines, sep="", end="", file=sys.stderr)


def _prepare_to_stop() -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    flush_output()
