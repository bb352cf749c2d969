"""Collectives over raw buffers: the one door to the transport, so that the guard and a trace see all data that moves.

Every rank of `group` must make the call. `subject` is the value that the collective is about, and `purpose` a few
words on what becomes of it; the ranks must agree on both, though not on its array or its cuts.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.dist import devices
from shardwise.dist.comm.staging import Staged
from shardwise.dist.comm.tracing import Timed, announce, listeners
from shardwise.dist.comm.transport import Messages
from shardwise.dist.guard.agreement import require_same_plugins
from shardwise.dist.guard.handshake import Handshake
from shardwise.dist.layout.mesh import Group
from shardwise.dist.layout.tiling import Array, Piece, Tiling
from shardwise.dist.runtime.world import current_transport, get_rank

_NOTHING = Piece(None, Tiling.of(None, ()), np.dtype(np.uint8))


def all_reduce(term: Array, group: Group, subject: Piece, how: str = "sum") -> Array:
    """The ranks' terms, combined element by element: `how` is sum, max, min, prod, any or all."""
    if len(group) == 1:
        return term
    total = np.empty(term.shape, term.dtype, like=term)
    handshake = Handshake("all_reduce", group, subject, "" if how == "sum" else f"by {how}", (term.size, term.itemsize))
    _run(handshake, term.nbytes, term, lambda transport: transport.all_reduce(term.ravel(), total.ravel(), group, how))
    return total


def all_gather(part: Array, counts: Sequence[int], group: Group, subject: Piece, purpose: str = "") -> Array:
    """The ranks' parts, flat and end to end. `counts` has their sizes."""
    if len(group) == 1:
        return part.ravel()
    whole = np.empty(sum(counts), part.dtype, like=part)
    handshake = Handshake("all_gather", group, subject, purpose, (*counts, part.itemsize))
    _run(handshake, part.nbytes, part, lambda transport: transport.all_gather(part.ravel(), whole, counts, group))
    return whole


def reduce_scatter(term: Array, counts: Sequence[int], group: Group, subject: Piece, purpose: str = "") -> Array:
    """This rank's flat part of the sum of the ranks' terms. `counts` has the parts' sizes."""
    handshake = Handshake("reduce_scatter", group, subject, purpose, (*counts, term.itemsize))
    part, flat = np.empty(counts[group.index(get_rank())], term.dtype, like=term), term.ravel()
    _run(handshake, term.nbytes, term, lambda transport: transport.reduce_scatter(flat, part, counts, group, "sum"))
    return part


def all_to_all(sends: Messages, receives: Messages, group: Group, subject: Piece, purpose: str = "") -> None:
    """Fill each (rank, buffer) of `receives` from that rank's `sends`, in order. Buffers may be strided."""
    nbytes, any_buffer = 0, (sends or receives)[0][1] if sends or receives else None
    for _, part in sends:
        nbytes += part.nbytes
    handshake = Handshake("all_to_all", group, subject, purpose)
    _run(handshake, nbytes, any_buffer, lambda transport: transport.all_to_all(sends, receives))


def broadcast(description: Any, root: int, group: Group) -> Any:
    """What `root` passes, which must be JSON: how ranks learn the shape of something that only others have seen."""
    text = np.frombuffer(json.dumps(description).encode(), np.uint8).copy()
    length = np.array([text.size])

    def spread(transport: Any) -> Array:
        if transport.rank == root:
            transport.exchange([(peer, part) for peer in group if peer != root for part in (length, text)], [])
            return text
        transport.exchange([], [(root, length)])
        received = np.empty(length[0], np.uint8)
        transport.exchange([], [(root, received)])
        return received

    return json.loads(_run(Handshake("broadcast", group, _NOTHING), text.size, None, spread).tobytes())


def barrier() -> None:
    """Wait until every rank of the job has arrived."""
    everyone = tuple(range(current_transport.get().size))
    _run(Handshake("barrier", everyone, _NOTHING), 0, None, lambda transport: transport.barrier(everyone))


def all_gather_json(value: Any, purpose: str) -> list[Any]:
    """What each rank of the job passes."""
    everyone = tuple(range(current_transport.get().size))
    handshake = Handshake("all_gather", everyone, _NOTHING, purpose)
    return _run(handshake, len(json.dumps(value)), None, lambda transport: transport.gather_json(value, everyone))


def agree(
    call: str,
    group: Group,
    subject: Piece | None,
    purpose: str = "",
    data: int = 0,
    replicas: int = 0,
    sizes: tuple[int, ...] = (),
) -> int:
    """Only the guard's part of a collective. Returns the lineage of `subject`, which ranks that pass 0 learn here."""
    transport = current_transport.get()
    with transport.turn(group):
        return transport.meet(Handshake(call, group, subject or _NOTHING, purpose, sizes, data, replicas))


def _run(handshake: Handshake, nbytes: int, buffer: Array | None, communicate: Callable[[Any], Any]) -> Any:
    """Call `communicate` with the transport to use, once the ranks have met. No other thread may use it meanwhile."""
    transport, group = current_transport.get(), handshake.group
    on_gpu = buffer is not None and not isinstance(buffer, (np.ndarray, np.generic))
    if len(group) == 1:
        return communicate(transport)
    if on_gpu:
        devices.synchronize()  # a rank that is to raise must do so before the others count on it
    entry = announce(handshake, nbytes) if listeners.get() else None
    with transport.turn(group):
        transport.meet(handshake)
        require_same_plugins(transport, group)
        carrier = Staged(transport) if on_gpu and not transport.reads_cuda else transport
        return communicate(carrier if entry is None else Timed(carrier, entry))
