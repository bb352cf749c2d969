"""Handshake, waiting and stopping, over MPI. Importing this module starts MPI.

A handshake is a dissemination barrier whose messages are headers: in round r a rank sends its header 2**r places ahead
in the group, and goes on only if the one from as far behind is equal. So whoever leaves it knows that all agree, and
the data's own collective, which blocks, cannot hang. Two ranks must reach the handshakes that they share in one order,
so a single channel serves all groups, and a handshake that is out of order shows as a difference.

A rank that has waited for a while sends a probe to the rank that it waits for. If that one has not sent the header in
question and is itself waiting, it passes the probe on. A probe that comes home proves a deadlock, and one that reaches
a rank that has exited proves a wait without end (Chandy, Misra and Haas, 1983). A busy rank does not listen, and is
given time.
"""

import functools
import json
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from mpi4py import MPI

from shardwise.dist.guard.exits import flush_output
from shardwise.dist.guard.handshake import Handshake, Header
from shardwise.dist.guard.report import Cause, Status, report
from shardwise.dist.guard.settings import NOTICE_SECONDS, TIMEOUT_SECONDS
from shardwise.dist.guard.sites import user_line
from shardwise.dist.guard.turns import Turn, different_threads
from shardwise.dist.layout.mesh import Group

_HEADER = struct.Struct(f"<{len(Header._fields)}Q")

_SPIN_SECONDS = 0.1  # waking from a sleep would slow the short waits of every step
_LISTEN_SECONDS = 0.05
_PROBE_SECONDS = 1.25  # and again at each doubling
_GRACE_SECONDS = 1.5  # for the other ranks to say what they are doing, once the job is to stop


class _Stop(NamedTuple):
    cause: Cause
    status: Status
    show: Callable[[], object]  # prints what follows the report
    code: int


class Watchdog:
    def __init__(self, world: MPI.Intracomm) -> None:
        self.rank, self.size = world.rank, world.size
        self.spins = True  # unless ranks outnumber cores, when that starves the one waited for
        self._headers, self._talk = world.Dup(), world.Dup()
        self._sent, self._received = [0] * self.size, [0] * self.size  # headers, by peer
        self._inbox = bytearray(_HEADER.size)
        self._outbox: list[MPI.Request] = []
        self.turn = Turn(self._fail_here)
        self._asked: _Stop | None = None  # by a thread that does not have the turn, of the one that does

    def meet(self, handshake: Handshake) -> int:
        """Return the value's lineage once all ranks of the group are in the same collective, or stop the job."""
        fields = handshake.header()
        header = _HEADER.pack(*fields)
        try:
            for ahead, behind in _rounds(handshake.group, self.rank):
                receiving, sending = self._headers.Irecv(self._inbox, behind), self._headers.Isend(header, ahead)
                self._sent[ahead] += 1
                if not receiving.Test():
                    self._wait(receiving, handshake, behind, self._received[behind])
                self._received[behind] += 1
                if not sending.Test():
                    self._wait(sending, handshake, ahead, None)
                if self._inbox != header:
                    fields = self._reconciled(fields, handshake)
                    header = _HEADER.pack(*fields)
        except BaseException as error:  # a signal handler's; half a handshake cannot be taken back
            self._fail_here(error)
        return fields[1]

    def leave(self, status: Status) -> None:
        """Wait for the others to exit too, and stop the job if any of them turns out to wait for this rank."""
        request = self._talk.Ibarrier()
        while not request.Test():
            if any(path for _, path in self._probes(lambda: status)):
                self.stop("exit", status)
            time.sleep(0.002)

    def fail(self, error: BaseException, show: Callable[[], object]) -> NoReturn:
        """Stop the job for an exception, whose traceback `show` prints."""
        interrupted = isinstance(error, KeyboardInterrupt)
        doing = "was interrupted" if interrupted else f"raised {type(error).__name__}"
        status = Status(doing, user_line(error.__traceback__), error=str(error).partition("\n")[0][:500])
        self.stop("failure", status, show, 130 if interrupted else 1)

    def stop(self, cause: Cause, status: Status, show: Callable[[], object] = str, code: int = 1) -> NoReturn:
        """Report, and end the job. Any thread may call it."""
        stop, statuses = _Stop(cause, status, show, code), {self.rank: status}
        try:
            _prepare_to_stop()
            if self._take_turn(stop):
                statuses, threads = self._confer(cause, status)
                if cause != "failure":
                    stop = self._traced_to_threads(stop, threads)
            print(report(stop.cause, self.rank, statuses | {self.rank: stop.status}, self.size), file=sys.stderr)
            stop.show()
            flush_output()
            time.sleep(0.2)  # the launcher drops output that it has not forwarded by the time of the abort
        finally:
            MPI.COMM_WORLD.Abort(stop.code)

    def _fail_here(self, error: BaseException) -> NoReturn:
        self.fail(error, functools.partial(_show_with_callers, error, traceback.extract_stack()))

    def _take_turn(self, stop: _Stop) -> bool:
        """A thread that has the turn and waits will stop the job in this one's place. One stuck in MPI will not."""
        if self.turn.take(timeout=0):
            return True
        self._asked = stop
        is_taken, self._asked = self.turn.take(timeout=10 * _GRACE_SECONDS), None
        return is_taken

    def _confer(self, cause: Cause, status: Status) -> tuple[dict[int, Status], dict[int, str]]:
        """Several ranks may come here at once. They hear of each other, and only the one that is to report returns.

        It gets what each rank is doing, and for those that are in a collective, the name of that thread.
        """
        for _ in self._probes(lambda: status):  # does not return if another rank is stopping the job already
            pass
        for peer in {*range(self.size)} - {self.rank}:
            self._say(peer, "stop", [cause, status, _thread()])
        statuses, causes, threads = {self.rank: status}, {self.rank: cause}, {self.rank: _thread()}
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(statuses) < self.size and time.monotonic() < deadline:
            for peer, topic, content in self._messages():
                if topic in ("stop", "status"):
                    causes |= {peer: content[0]} if topic == "stop" else {}
                    statuses[peer], threads[peer] = Status(*content[1]), content[2]
            time.sleep(0.005)
        if min(causes, key=lambda rank: (causes[rank] != "failure", rank)) != self.rank:
            self._await_the_end(status)
        return statuses, {rank: name for rank, name in threads.items() if statuses[rank].header}

    def _traced_to_threads(self, stop: _Stop, threads: dict[int, str]) -> _Stop:
        """Two threads that race reach their collectives in another order on each rank, which looks like a mismatch."""
        if threading.active_count() > 1:
            time.sleep(0.2)  # for the one that has lost the race here to arrive
        if self._asked:
            return self._asked
        if stop.cause in ("mismatch", "cycle") and len({*threads.values()}) > 1:
            return stop._replace(cause="failure", show=lambda: traceback.print_exception(different_threads(threads)))
        return stop

    def _reconciled(self, fields: tuple[int, ...], handshake: Handshake) -> tuple[int, ...]:
        """The headers may differ only in that one of them does not know the lineage."""
        own, other = Header(*fields), Header(*_HEADER.unpack(self._inbox))
        if own._replace(lineage=own.lineage or other.lineage) != other._replace(lineage=other.lineage or own.lineage):
            self.stop("mismatch", _status(handshake))
        return own._replace(lineage=own.lineage or other.lineage)

    def _wait(self, request: MPI.Request, handshake: Handshake, peer: int, received: int | None) -> None:
        """`received` counts the headers had from `peer`, if it is the next of those that is awaited."""
        start, next_probe, peer_waits = time.monotonic(), _PROBE_SECONDS, False
        while not request.Test():
            waited = time.monotonic() - start
            if waited > _SPIN_SECONDS or not self.spins:
                time.sleep(min(waited / 50, 0.005))
            if waited < _LISTEN_SECONDS:
                continue
            for sender, path in self._probes(lambda: _status(handshake)):
                if path is None:
                    peer_waits |= sender == peer
                    continue
                self._say(sender, "waiting", None)
                if received is not None and path[0] == self.rank:
                    self.stop("cycle", _status(handshake))
                if received is not None and self.rank not in path:
                    self._say(peer, "probe", [received, [*path, self.rank]])
            if waited > TIMEOUT_SECONDS:
                self.stop("timeout", _status(handshake))
            if waited > next_probe:
                if next_probe >= NOTICE_SECONDS and not peer_waits:  # so only those next to the slow rank speak
                    notice = (
                        f"rank {self.rank} has waited {waited:.0f} s for rank {peer}, in {handshake} at {user_line()}"
                    )
                    print(f"shardwise: {notice}", file=sys.stderr, flush=True)
                self._say(peer, "probe", [received, [self.rank]])
                next_probe, peer_waits = 2 * next_probe, False

    def _probes(self, status: Callable[[], Status]) -> Iterator[tuple[int, Any]]:
        """The sender and path of each probe that still holds; the path None says that the sender is waiting too."""
        if asked := self._asked:
            self._asked = None
            self.stop(*asked)
        for peer, topic, content in self._messages():
            if topic == "stop":
                self._await_the_end(status(), peer)
            elif topic == "waiting":
                yield peer, None
            elif topic == "probe" and content[0] == self._sent[peer]:
                yield peer, content[1]

    def _await_the_end(self, status: Status, *askers: int) -> NoReturn:
        """Answer the ranks that are stopping the job. Should the reporter die first, stop it all the same."""
        _prepare_to_stop()
        deadline = time.monotonic() + 10 * _GRACE_SECONDS
        while time.monotonic() < deadline:
            for peer in [*askers, *(peer for peer, topic, _ in self._messages() if topic == "stop")]:
                self._say(peer, "status", [None, status, _thread()])
            askers = ()
            time.sleep(0.005)
        MPI.COMM_WORLD.Abort(1)

    def _say(self, peer: int, topic: str, content: Any) -> None:
        self._outbox = [request for request in self._outbox if not request.Test()]
        self._outbox.append(self._talk.Isend(json.dumps([topic, content]).encode(), peer))

    def _messages(self) -> Iterator[tuple[int, str, Any]]:
        found = MPI.Status()
        # Some libraries see a message only at the probe after the one that has let it arrive.
        while self._talk.Iprobe(status=found) or self._talk.Iprobe(status=found):
            text = bytearray(found.Get_count())
            self._talk.Recv(text, found.source)
            topic, content = json.loads(text)
            yield found.source, topic, content


@functools.lru_cache(maxsize=4096)
def _rounds(group: Group, rank: int) -> list[tuple[int, int]]:
    ordered = sorted(group)
    place, size = ordered.index(rank), len(ordered)
    return [(ordered[(place + 2**r) % size], ordered[(place - 2**r) % size]) for r in range((size - 1).bit_length())]


def _status(handshake: Handshake) -> Status:
    error = sys.exception()  # as when `finally` saves a checkpoint: that is the cause, and would never be printed
    cause = "" if error is None else f"after {_summary(error)} at {user_line(error.__traceback__)}"
    return Status(str(handshake), user_line(), handshake.group, handshake.header(), cause)


def _thread() -> str:
    return threading.current_thread().name


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}({str(error).partition(chr(10))[0][:500]!r})"


def _show_with_callers(error: BaseException, stack: traceback.StackSummary) -> None:
    lines = ["Traceback (most recent call last):\n", *stack.format(), *traceback.format_exception_only(error)]
    print(*lines, sep="", end="", file=sys.stderr)


def _prepare_to_stop() -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    flush_output()
