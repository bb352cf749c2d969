"""Collectives over raw buffers: the one door to the transport, so that a trace sees all communication.

Every rank of `group` must make the call. `subject` is the value that the collective is about.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.dist.agreement import require_same_plugins
from shardwise.dist.layout import Array, Piece, Tiling
from shardwise.dist.mesh import Group
from shardwise.dist.tracing import note
from shardwise.dist.transport import Messages, Transport
from shardwise.dist.world import current_transport

_NOTHING = Piece(None, Tiling.of(None, ()), np.dtype(np.uint8))


def all_reduce(term: Array, group: Group, subject: Piece, how: str = "sum") -> Array:
    """The ranks' terms, combined element by element: `how` is sum, max, min, prod, any or all."""
    if len(group) == 1:
        return term
    total = np.empty(term.shape, term.dtype)
    _begin("all_reduce", term.nbytes, group, subject).all_reduce(term.ravel(), total.ravel(), group, how)
    return total


def all_gather(part: Array, counts: Sequence[int], group: Group, subject: Piece) -> Array:
    """The ranks' parts, flat and end to end. `counts` has their sizes."""
    if len(group) == 1:
        return part.ravel()
    whole = np.empty(sum(counts), part.dtype)
    _begin("all_gather", part.nbytes, group, subject).all_gather(part.ravel(), whole, counts, group)
    return whole


def reduce_scatter(term: Array, counts: Sequence[int], group: Group, subject: Piece) -> Array:
    """This rank's flat part of the sum of the ranks' terms. `counts` has the parts' sizes."""
    transport = _begin("reduce_scatter", term.nbytes, group, subject)
    part = np.empty(counts[group.index(transport.rank)], term.dtype)
    transport.reduce_scatter(term.ravel(), part, counts, group, "sum")
    return part


def all_to_all(sends: Messages, receives: Messages, group: Group, subject: Piece) -> None:
    """Fill each (rank, buffer) of `receives` from that rank's `sends`, in order. Buffers may be strided."""
    transport = _begin("all_to_all", sum([buffer.nbytes for _, buffer in sends]), group, subject)
    rank = transport.rank
    packed = [(peer, part if peer == rank or part.flags.c_contiguous else part.copy()) for peer, part in sends]
    landed = [(p, to if p == rank or to.flags.c_contiguous else np.empty(to.shape, to.dtype)) for p, to in receives]
    transport.all_to_all(packed, landed)
    for (_, arrived), (_, target) in zip(landed, receives, strict=True):
        if arrived is not target:
            target[...] = arrived


def broadcast(description: Any, root: int, group: Group) -> Any:
    """What `root` passes, which must be JSON: how ranks learn the shape of something that only others have seen."""
    text = np.frombuffer(json.dumps(description).encode(), np.uint8).copy()
    transport, length = _begin("broadcast", text.size, group, _NOTHING), np.array([text.size])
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
    _begin("barrier", 0, everyone, _NOTHING).barrier(everyone)


def _begin(kind: str, nbytes: int, group: Group, subject: Piece) -> Transport:
    transport = current_transport.get()
    if len(group) > 1:
        require_same_plugins(transport, group)
        note(kind, nbytes, group, subject)
    return transport
