"""The guard over MPI: the handshake before a collective, and the watch for deadlocks. Importing it starts MPI.

A handshake is a dissemination barrier whose messages are headers: in round r a rank sends its header 2**r places ahead
in the group, and goes on only if the one from as far behind is equal. So whoever leaves it knows that all agree, and
the data's own collective, which blocks, cannot hang. Two ranks must reach the handshakes that they share in one order,
so a single communicator serves all groups, and a handshake that is out of order shows as a difference.

A small collective needs no round of its own: each message also carries the data that its sender has so far, which makes
the handshake Bruck's all-gather. Ranks that share memory send their headers straight to each other instead, on a
`Channel`, ahead of the data.

A rank that has waited for a while sends a probe to the rank that it waits for. If that one has not sent the header in
question and is itself waiting, it passes the probe on. A probe that comes home proves a deadlock, and one that reaches
a rank that has exited proves a wait without end (Chandy, Misra and Haas, 1983). A busy rank does not listen, and is
given time.
"""

import functools
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from shardwise.dist.comm._channel import Channel
from shardwise.dist.guard.abort import Aborter
from shardwise.dist.guard.base import Guard
from shardwise.dist.guard.checksums import Entry, first_difference
from shardwise.dist.guard.handshake import NOTHING, Handshake, Header
from shardwise.dist.guard.mailbox import Mailbox
from shardwise.dist.guard.report import Status, first_line
from shardwise.dist.guard.settings import ENABLED, FULL, NOTICE_SECONDS, TIMEOUT_SECONDS
from shardwise.dist.guard.sites import user_line
from shardwise.dist.layout.mesh import Group
from shardwise.dist.layout.tiling import Array

_HEADER = struct.Struct(f"<{len(Header._fields)}Q")

_MOST_CARRIED_BYTES = 2**14  # of all ranks together; beside more, the headers' own round costs little
_SPIN_SECONDS = 0.1  # waking from a sleep would slow the short waits of every step
_LISTEN_SECONDS = 0.05
_PROBE_SECONDS = 1.25  # and again at each doubling


@dataclass
class _Wait:
    peer: int
    received: int | None  # how many headers have come from it; None if this is no wait for a header
    is_local: bool  # whether it is on the channel, whose headers are counted apart
    start: float = field(default_factory=time.monotonic)
    next_probe: float = _PROBE_SECONDS
    peer_waits: bool = False


class Watchdog(Guard):
    _handshake: Handshake  # the latest
    _header: bytes

    def __init__(self, world: MPI.Intracomm, channel: Channel, gather_json: Callable[[Any, Group], list[Any]]) -> None:
        super().__init__()
        self._rank, self._size, self._gather_json = world.rank, world.size, gather_json
        self._headers, self._mailbox = world.Dup(), Mailbox(world)
        self._sent, self._received = [0] * world.size, [0] * world.size  # counts of headers, by peer
        self._incoming, self._status = bytearray(_HEADER.size + _MOST_CARRIED_BYTES), MPI.Status()
        self._has_left = self._is_put_off = False
        self.aborter = Aborter(self._mailbox)
        self.channel = channel

    def lock(self, group: Group) -> AbstractContextManager[None]:
        if len(group) == 1:
            return super().lock(group)
        self.aborter.lock.require_usable()
        return self.aborter.lock

    def shake_hands(self, handshake: Handshake, with_data: bool = False, timed: bool = False) -> int:
        if not ENABLED:
            self.channel.clear()
            return handshake.subject.lineage
        if FULL:  # operands first, since the one that differs says more than the lineage that it has changed
            self._compare_headers(handshake._replace(subject=handshake.subject._replace(lineage=0)), False)
            self._compare_checksums(handshake.group)
        self._compare_headers(handshake, with_data)
        if timed and not self._is_put_off:
            self.finish()
            self.agreed_at = time.perf_counter()
        return handshake.subject.lineage or Header(*_HEADER.unpack(self._header)).lineage

    def repeatable(self, group: Group) -> Handshake | None:
        is_plain = ENABLED and not FULL and self.channel.reaches(group)
        return self._handshake if is_plain and self._handshake.group == group else None

    def complete(self, part: Array | None = None) -> Array | None:
        """Make the handshake over MPI that was left for the data, if there is one.

        All ranks of its group pass a flat `part` of one size, or None. If the parts are small enough to travel with the
        headers, it returns them, as a row for each rank.
        """
        if not self._is_put_off:
            return None
        self._is_put_off, group = False, self._handshake.group
        if not isinstance(part, np.ndarray) or not 0 < part.nbytes * len(group) <= _MOST_CARRIED_BYTES:
            self._disseminate(b"")
            return None
        parts = np.frombuffer(self._disseminate(part.tobytes()), part.dtype).reshape(len(group), part.size)
        return parts.take(_places_behind(group, self._rank), 0)

    def time_out(self) -> NoReturn:
        """Stop the job, because the latest collective has taken too long."""
        self.aborter.stop("timeout", _status(self._handshake))

    def finish(self, repeated: Handshake | None = None, header: bytes = b"") -> None:
        """Wait until the channel has moved all that is queued on it.

        A caller that has `repeated` a handshake, by queueing its `header`, passes both.
        """
        try:
            if not self.channel.progress():
                if repeated is not None:
                    self._handshake, self._header = repeated, header
                self._wait_on_channel()
        except BaseException as error:  # half a message cannot be taken back
            self.aborter.fail_here(error)

    def leave(self, status: Status) -> None:
        """Wait for the others to exit too, and stop the job if any of them turns out to wait for this rank."""
        if self._has_left:
            return
        self._has_left = True
        with self.aborter.lock:
            request = self._mailbox.communicator.Ibarrier()
            while not request.Test():
                if any(path for _, path in self._probes(lambda: status)):
                    self.aborter.stop("exit", status)
                time.sleep(0.002)
            if FULL:
                everyone = tuple(range(self._size))
                self._handshake = Handshake("exit", everyone, NOTHING)
                self._is_put_off = False
                self.channel.clear()
                self._compare_checksums(everyone)

    def before_finalizing(self, action: Callable[[], None]) -> None:
        """Run `action` if the program finalizes MPI itself, which begins by deleting the attributes of COMM_SELF."""
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: action()), None)

    def _compare_headers(self, handshake: Handshake, with_data: bool) -> None:
        """Stop the job unless all ranks of the group have the same header."""
        self._handshake, self._header = handshake, _HEADER.pack(*handshake.header())
        self._is_put_off = not self.channel.reaches(handshake.group)
        if not self._is_put_off:
            self.channel.swap_headers(self._header, handshake.group)
            if not with_data:
                self.finish()
        elif not with_data:
            self.complete()

    def _disseminate(self, part: bytes) -> bytes:
        """Returns the `part` of this rank, and then that of each rank behind it."""
        group, held, size = self._handshake.group, part, _HEADER.size
        try:
            for ahead, behind in _rounds(group, self._rank):
                message = self._header + held[: len(group) * len(part) - len(held)]
                receiving = self._headers.Irecv(self._incoming, behind)
                sending = self._headers.Isend(message, ahead)
                self._sent[ahead] += 1
                if not receiving.Test(self._status):
                    self._wait(receiving, behind, self._received[behind])
                self._received[behind] += 1
                if not sending.Test():
                    self._wait(sending, ahead, None)
                if not self._incoming.startswith(self._header):
                    self._merge(self._incoming[:size])
                if self._status.count != len(message):
                    self.aborter.stop("mismatch", _status(self._handshake))
                held += self._incoming[size : len(message)]
        except BaseException as error:  # from a signal handler; half a handshake cannot be taken back
            self.aborter.fail_here(error)
        self.agreed_at = time.perf_counter()
        return held

    def _merge(self, incoming: bytes | bytearray) -> None:
        """The headers may differ only in that one of them does not know the lineage."""
        own, other = Header(*_HEADER.unpack(self._header)), Header(*_HEADER.unpack(incoming))
        merged = own._replace(lineage=own.lineage or other.lineage)
        if merged != other._replace(lineage=other.lineage or own.lineage):
            self.aborter.stop("mismatch", _status(self._handshake))
        self._header = _HEADER.pack(*merged)

    def _compare_checksums(self, group: Group) -> None:
        logs = self._gather_json(self.checksums.unseen_by(group), group)
        if entries := first_difference([[Entry(*entry) for entry in log] for log in logs]):
            if (own := entries[group.index(self._rank)]) is None:
                self.aborter.stop("values", Status("has not run that op on the same shard"))
            self.aborter.stop("values", Status(own.doing, own.site, group, checksum=own.checksum))

    def _wait(self, request: MPI.Request, peer: int, received: int | None) -> None:
        """Wait for a receive from `peer`, which has sent `received` headers before; or if that is None, for a send."""
        wait = _Wait(peer, received, is_local=False)
        while not request.Test(None if received is None else self._status):
            waited = time.monotonic() - wait.start
            if waited > _SPIN_SECONDS or not self.channel.spins:
                time.sleep(min(waited / 50, 0.005))
            self._listen(wait, waited)

    def _wait_on_channel(self) -> None:
        wait = None
        while True:
            if (other := self.channel.other_header) is not None:
                self._merge(other)
            elif not ENABLED:
                self._mailbox.communicator.Iprobe()  # lets MPI get on with the program's own messages
            else:
                awaited = self.channel.awaited()
                if wait is None or (wait.peer, wait.received) != awaited:
                    wait = _Wait(*awaited, is_local=True)
                self._listen(wait, time.monotonic() - wait.start)
            if self.channel.progress(spin=False):
                return

    def _listen(self, wait: _Wait, waited: float) -> None:
        """Answer the other ranks, and send a probe when one is due."""
        if waited < _LISTEN_SECONDS:
            return
        handshake, peer = self._handshake, wait.peer
        for sender, path in self._probes(lambda: _status(handshake)):
            if path is None:
                wait.peer_waits |= sender == peer
                continue
            self._mailbox.send(sender, "waiting", None)
            if wait.received is not None and path[0] == self._rank:
                self.aborter.stop("cycle", _status(handshake))
            if wait.received is not None and self._rank not in path:
                self._mailbox.send(peer, "probe", [wait.received, wait.is_local, [*path, self._rank]])
        if waited > TIMEOUT_SECONDS:
            self.time_out()
        if waited > wait.next_probe:
            # Only those next to the slow rank speak.
            is_next = not wait.is_local or _rounds(handshake.group, self._rank)[0][1] == peer
            if wait.next_probe >= NOTICE_SECONDS and is_next and not wait.peer_waits:
                notice = f"rank {self._rank} has waited {waited:.0f} s for rank {peer}, in {handshake}"
                print(f"shardwise: {notice} at {user_line()}", file=sys.stderr, flush=True)
            self._mailbox.send(peer, "probe", [wait.received, wait.is_local, [self._rank]])
            wait.next_probe, wait.peer_waits = 2 * wait.next_probe, False

    def _probes(self, status: Callable[[], Status]) -> Iterator[tuple[int, Any]]:
        """The sender and path of each probe that still holds. The path None says that the sender is waiting too."""
        for peer, topic, content in self.aborter.poll(status):
            if topic == "waiting":
                yield peer, None
            elif topic == "probe":
                received, is_local, path = content
                if received == (self.channel.headers_sent(peer) if is_local else self._sent[peer]):
                    yield peer, path


@functools.lru_cache(maxsize=4096)
def _rounds(group: Group, rank: int) -> list[tuple[int, int]]:
    """For each round of a handshake, the rank to send to and the rank to receive from."""
    ordered = sorted(group)
    place, size = ordered.index(rank), len(ordered)
    return [(ordered[(place + 2**r) % size], ordered[(place - 2**r) % size]) for r in range((size - 1).bit_length())]


@functools.lru_cache(maxsize=4096)
def _places_behind(group: Group, rank: int) -> Array:
    """For each rank of `group`, how many places it is behind `rank` in a handshake."""
    places = {member: place for place, member in enumerate(sorted(group))}
    return np.array([(places[rank] - places[member]) % len(group) for member in group])


def _status(handshake: Handshake) -> Status:
    cause = ""
    if (error := sys.exception()) is not None:  # as when `finally` saves a checkpoint; it would never be printed
        cause = f"after {type(error).__name__}({first_line(error)!r}) at {user_line(error.__traceback__)}"
    return Status(str(handshake), user_line(), handshake.group, handshake.header(), cause)
