"""Collectives over raw buffers: the one door to the transport, so that the guard and a trace see all data that moves.

Every rank of `group` must make the call. `subject` is the value that the collective is about, and `purpose` a few
words on what becomes of it; the ranks must agree on both, though not on its array or its cuts.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardwise.dist import devices
from shardwise.dist.agreement import require_same_plugins
from shardwise.dist.guard.meeting import Meeting
from shardwise.dist.layout import Array, Piece, Tiling
from shardwise.dist.mesh import Group
from shardwise.dist.staging import Staged
from shardwise.dist.tracing import Timed, announce, listeners
from shardwise.dist.transport import Messages
from shardwise.dist.world import current_transport

_NOTHING = Piece(None, Tiling.of(None, ()), np.dtype(np.uint8))


def all_reduce(term: Array, group: Group, subject: Piece, how: str = "sum") -> Array:
    """The ranks' terms, combined element by element: `how` is sum, max, min, prod, any or all."""
    if len(group) == 1:
        return term
    total = np.empty(term.shape, term.dtype, like=term)
    meeting = Meeting("all_reduce", group, subject, "" if how == "sum" else f"by {how}", (term.size, term.itemsize))
    with _begin(meeting, term.nbytes, term) as transport:
        transport.all_reduce(term.ravel(), total.ravel(), group, how)
    return total


def all_gather(part: Array, counts: Sequence[int], group: Group, subject: Piece, purpose: str = "") -> Array:
    """The ranks' parts, flat and end to end. `counts` has their sizes."""
    if len(group) == 1:
        return part.ravel()
    whole = np.empty(sum(counts), part.dtype, like=part)
    meeting = Meeting("all_gather", group, subject, purpose, (*counts, part.itemsize))
    with _begin(meeting, part.nbytes, part) as transport:
        transport.all_gather(part.ravel(), whole, counts, group)
    return whole


def reduce_scatter(term: Array, counts: Sequence[int], group: Group, subject: Piece, purpose: str = "") -> Array:
    """This rank's flat part of the sum of the ranks' terms. `counts` has the parts' sizes."""
    meeting = Meeting("reduce_scatter", group, subject, purpose, (*counts, term.itemsize))
    with _begin(meeting, term.nbytes, term) as transport:
        part = np.empty(counts[group.index(transport.rank)], term.dtype, like=term)
        transport.reduce_scatter(term.ravel(), part, counts, group, "sum")
    return part


def all_to_all(sends: Messages, receives: Messages, group: Group, subject: Piece, purpose: str = "") -> None:
    """Fill each (rank, buffer) of `receives` from that rank's `sends`, in order. Buffers may be strided."""
    nbytes, any_buffer = 0, (sends or receives)[0][1] if sends or receives else None
    for _, part in sends:
        nbytes += part.nbytes
    with _begin(Meeting("all_to_all", group, subject, purpose), nbytes, any_buffer) as transport:
        transport.all_to_all(sends, receives)


def broadcast(description: Any, root: int, group: Group) -> Any:
    """What `root` passes, which must be JSON: how ranks learn the shape of something that only others have seen."""
    text = np.frombuffer(json.dumps(description).encode(), np.uint8).copy()
    length = np.array([text.size])
    with _begin(Meeting("broadcast", group, _NOTHING), text.size) as transport:
        if transport.rank == root:
            transport.exchange([(peer, part) for peer in group if peer != root for part in (length, text)], [])
        else:
            transport.exchange([], [(root, length)])
            text = np.empty(length[0], np.uint8)
            transport.exchange([], [(root, text)])
    return json.loads(text.tobytes())


def barrier() -> None:
    """Wait until every rank of the job has arrived."""
    everyone = tuple(range(current_transport.get().size))
    with _begin(Meeting("barrier", everyone, _NOTHING), 0) as transport:
        transport.barrier(everyone)


def all_gather_json(value: Any, purpose: str) -> list[Any]:
    """What each rank of the job passes."""
    everyone = tuple(range(current_transport.get().size))
    meeting = Meeting("all_gather", everyone, _NOTHING, purpose)
    with _begin(meeting, len(json.dumps(value))) as transport:
        return transport.gather_json(value, everyone)


def agree(call: str, group: Group, subject: Piece | None, purpose: str = "", data: int = 0, replicas: int = 0) -> int:
    """Only the guard's part of a collective. Returns the lineage of `subject`, which ranks that pass 0 learn here."""
    transport = current_transport.get()
    with transport.turn(group):
        return transport.meet(Meeting(call, group, subject or _NOTHING, purpose, data=data, replicas=replicas))


@contextmanager
def _begin(meeting: Meeting, nbytes: int, buffer: Array | None = None) -> Iterator[Any]:
    """The transport to use, once the ranks have met. It is this thread's until the block ends."""
    transport, group = current_transport.get(), meeting.group
    on_gpu = buffer is not None and not isinstance(buffer, (np.ndarray, np.generic))
    if len(group) == 1:
        yield transport
        return
    if on_gpu:
        devices.synchronize()  # a rank that is to raise must do so before the others count on it
    entry = announce(meeting, nbytes) if listeners.get() else None
    with transport.turn(group):
        transport.meet(meeting)
        require_same_plugins(transport, group)
        carrier = Staged(transport) if on_gpu and not transport.reads_cuda else transport
        yield carrier if entry is None else Timed(carrier, entry)
