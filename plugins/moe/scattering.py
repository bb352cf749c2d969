"""Paddle's `global_scatter` and `global_gather`: the layer's exchange, on per-rank tensors with the caller's counts."""

from typing import Any

import numpy as np

from shardwise.core import Tensor, collective, composite, is_grad_enabled, ops, piece_of
from shardwise.dist import (
    Array,
    Group,
    Piece,
    ProcessMesh,
    Shard,
    Tiling,
    all_gather,
    get_rank,
    get_world_size,
    require_usable,
)
from shardwise.plugins.moe.messages import Messages


@composite(constant="local_count global_count")
def global_scatter(x: Tensor, local_count: Tensor, global_count: Tensor, group: ProcessMesh | None = None) -> Tensor:
    """Send this rank's rows, ordered by (rank, expert), to the experts; they arrive ordered by (expert, source rank).

    With E experts on each rank, `local_count[d * E + e]` rows go to expert e of rank d, and `global_count[s * E + e]`
    come from rank s to this rank's expert e. The ranks of `group`, a mesh of one axis, call it; by default all do.
    """
    return _exchange(x, _agreed_messages(x, local_count, global_count, group, to_experts=True))


@composite(constant="local_count global_count")
def global_gather(x: Tensor, local_count: Tensor, global_count: Tensor, group: ProcessMesh | None = None) -> Tensor:
    """The inverse of `global_scatter`, and its gradient. It takes the same two counts, not swapped."""
    return _exchange(x, _agreed_messages(x, local_count, global_count, group, to_experts=False))


@collective()
def _exchange(x: Tensor, messages: Messages) -> Piece:
    array: Any = piece_of(x).array
    rows = messages.exchange(array, _subject((x.shape[1],), x.dtype))
    return Piece(rows, Tiling.of(None, rows.shape, per_rank=True), x.dtype)


_exchange.grad(lambda grad, messages: _exchange(grad, messages.reversed()))

_MISFITS = (
    "x and the counts must be this rank's own, with no mesh; use to_local()",
    "x must be [rows, width]",
    "the two counts must be integers of one length, [ranks * experts of a rank]",
)
_SHARED = ("width", "dtype of x", "length of the counts", "need for a gradient")


def _agreed_messages(x: Tensor, local: Tensor, remote: Tensor, mesh: ProcessMesh | None, to_experts: bool) -> Messages:
    """Communicates. Every rank sees all that the others were given, so all of them raise, or none."""
    group = _ranks(mesh)
    place, length = group.index(get_rank()), local.size
    misfits = [
        any(tensor.is_dist() for tensor in (x, local, remote)),
        x.ndim != 2,
        any(c.dtype.kind not in "iu" or c.shape != (length,) for c in (local, remote)) or length % len(group) > 0,
    ]
    height, width = (*x.shape, 0, 0)[:2]
    dtype = int.from_bytes(x.dtype.name.encode().ljust(8))
    headers = _gathered([*misfits, width, dtype, length, x.requires_grad and is_grad_enabled(), height], group)
    if found := _first(headers[:, : len(_MISFITS)]):
        raise ValueError(f"on rank {group[found[0]]}, {_MISFITS[found[1]]}")
    if found := _first((headers != headers[0])[:, len(_MISFITS) : -1]):
        raise ValueError(f"ranks {group[0]} and {group[found[0]]} differ in the {_SHARED[found[1]]}; make them alike")

    experts, heights = length // len(group), headers[:, -1]
    counts = _gathered([local.numpy(), remote.numpy()], group).reshape(len(group), 2, len(group), experts)
    sent, arriving = counts[:, 0], counts[:, 1]  # [source, destination, expert] and [destination, source, expert]
    if found := _first((counts < 0) | (counts >= 2**40)):
        raise ValueError(f"rank {group[found[0]]} has a count that is negative, or 2**40 or more")
    name, totals = ("local_count", sent.sum((1, 2))) if to_experts else ("global_count", arriving.sum((1, 2)))
    if found := _first(totals != heights):
        raise ValueError(f"on rank {group[found[0]]}, x has {heights[found]} rows, but {name} sums to {totals[found]}")
    if found := _first(sent != arriving.swapaxes(0, 1)):
        source, target, expert = found
        raise ValueError(
            f"rank {group[source]} counts {sent[found]} rows for expert {expert} of rank {group[target]}, which counts "
            f"{arriving[target, source, expert]}; global_count must be the all-to-all of local_count"
        )
    messages = Messages.to_experts(group, np.repeat(group, experts).tolist(), sent[place], arriving[place])
    return messages if to_experts else messages.reversed()


def _first(flags: Array) -> tuple[int, ...]:
    """The index of the first that is set, or nothing."""
    return tuple(np.argwhere(flags)[:1].ravel().tolist())


def _ranks(mesh: ProcessMesh | None) -> Group:
    if mesh is None:
        return tuple(range(get_world_size()))
    if require_usable(mesh).ndim != 1 or not mesh.contains(get_rank()):
        raise ValueError("group must be a mesh of one axis, such as mesh['ep'], and only its ranks may call")
    return tuple(mesh.process_ids)


def _gathered(numbers: Any, group: Group) -> Array:
    own = np.array(numbers).astype(np.int64)
    return all_gather(own, [own.size] * len(group), group, _subject(own.shape, own.dtype)).reshape(len(group), own.size)


def _subject(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Piece:
    return Piece(None, Tiling.of(None, shape), dtype)


@composite(samples=[((12, 3),)])
def _there_and_back(x: Tensor) -> Tensor:
    """Each of 24 experts scales the rows that it gets, which shows that every row reached the right one."""
    mesh = ProcessMesh(range(get_world_size()))
    ranks, share = mesh.size, 24 // mesh.size
    counts = ops.reshard(np.eye(len(x), 24, dtype=np.int64)[:, np.arange(24) * 5 % 24], mesh, [Shard(0)])
    order = np.argsort(counts.to_local().numpy().argmax(1))
    local = counts.to_local().numpy().sum(0)
    remote = ops.dtensor_from_local(local.reshape(1, ranks, share), mesh, [Shard(0)]).numpy()[:, get_rank()]
    factors = np.repeat(np.arange(share) + share * get_rank() + 1, remote.sum(0))[:, None]
    rows = global_scatter(ops.reshard(x, mesh, [Shard(0)]).to_local()[order], local, remote.ravel())
    back = global_gather(rows * factors, local, remote.ravel())[np.argsort(order)]
    return ops.reshard(ops.dtensor_from_local(back, mesh, [Shard(0)]), x.process_mesh or mesh, None)


global_scatter.checked_through = global_gather.checked_through = _there_and_back

OPS = [global_scatter, global_gather]
