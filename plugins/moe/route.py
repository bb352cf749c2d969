"""Where each (token, choice) goes: worked out once per layer from one exchange of counts, and reused by backward.

The routed tensor has a row for every choice, ordered by (replica, expert, source rank). Its global shape is fixed,
and only its shard offsets depend on the data: a dropped choice does not travel, and leaves a row of zeros at the end of
its own rank's shard. With experts 0 and 1 on rank 0 and expert 2 on rank 1:

    rank    its tokens' choices    it sends, sorted    it holds, as (expert, source)
    0       2 0 0                  0 0 2               (0, 0) (0, 0) (0, 1) (1, 1)
    1       1 2 0 -1               0 1 2               (2, 0) (2, 1) zeros
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.core import Tensor, from_piece, piece_of, piece_on, tiling_of
from shardwise.dist import Array, Axes, Group, Piece, ProcessMesh, Tiling, get_rank, group_along, ways
from shardwise.kernels import rows
from shardwise.kernels.ops import routing
from shardwise.plugins.moe.capacity import count_choices
from shardwise.plugins.moe.messages import Messages


@dataclass(frozen=True, repr=False)
class Route:
    choices: Tiling  # [..., k], split along every axis that splits the experts
    rows: Tiling  # [tokens * k], the routed side
    counts: Tensor  # [replicas, experts]: the rows of each expert in each replica, on their ranks' hosts
    demand: Tensor  # [experts], replicated: how often each was chosen
    served: Tensor  # the same, after dropping
    slots: Array  # [local tokens, k]: each choice's row once this rank's are sorted by expert, or -1
    messages: Messages


def plan_route(
    mesh: ProcessMesh | None, x: Tensor, choices: Tensor, experts: Tensor, capacity: int | None, spared: Tensor | None
) -> Route:
    """`x` [..., width] and `experts` [experts, ...] lend their layouts. Communicates: an all-gather of counts.

    Choices that `spared` does not mark are dropped after they have used up capacity, which takes a second count.
    """
    rank, count = get_rank(), experts.shape[0]
    owners, expert_axes = tiling_of(experts).dim_offsets(0), tiling_of(experts).layout.splits[0]
    tiling = _token_tiling(mesh, tiling_of(x), choices.shape, expert_axes)
    layout = tiling.layout
    replica_axes = tuple(axis for axis in layout.split_axes if axis not in expert_axes)
    replicas = ways(layout, replica_axes)
    chosen = piece_of(choices, tiling)

    # sent[replica, source, expert]. A rank outside the mesh moves no rows, and any offsets serve it.
    sent, demand = np.zeros((replicas, len(owners) - 1, count), np.int64), np.zeros(count, np.int64)
    slots, messages, heights = np.empty((0, 0), np.int64), Messages((rank,), [], []), np.zeros(sent.shape[:2], np.int64)
    if chosen.array is not None:
        everyone, group = (group_along(mesh, axes, rank) for axes in (replica_axes + expert_axes, expert_axes))
        capacities = None if capacity is None else np.full(count, capacity)
        ids, counts, demand = count_choices(chosen, count, everyone, capacities)
        if spared is not None:
            is_spared: Any = piece_of(spared, tiling).array
            ids = np.where(is_spared, ids, -1)
            ids, counts, _ = count_choices(chosen._replace(array=ids), count, everyone)
        sent, (replica, place) = counts.reshape(sent.shape), divmod(everyone.index(rank), len(group))
        slots, arriving = rows(routing.slots_of(ids, sent[replica, place])), slice(owners[place], owners[place + 1])
        destinations = np.repeat(group, np.diff(owners)).tolist()
        messages = Messages.to_experts(group, destinations, sent[replica, place], sent[replica, :, arriving])
        heights = (_sizes(tiling, everyone) - counts.sum(axis=1)).reshape(heights.shape)

    per_replica = sent.sum(axis=1)
    before = np.concatenate([np.zeros((replicas, 1), np.int64), per_replica.cumsum(axis=1)], axis=1)
    heights = heights + np.diff(before[:, owners])
    offsets = (0, *heights.cumsum().tolist()[:-1], math.prod(choices.shape))

    def tensor(whole: Array, splits: list[Axes], dim_offsets: list[tuple[int, ...] | None], device: str) -> Tensor:
        target = Tiling.of(mesh, whole.shape, splits, offsets=dim_offsets, per_rank=layout.per_rank)
        box = target.box_of(rank)
        local = None if box is None else whole[box.within(box._replace(start=(0,) * whole.ndim))]
        return from_piece(piece_on(Piece(local, target, whole.dtype, chosen.lineage), device))

    return Route(
        choices=tiling,
        rows=Tiling.of(mesh, offsets[-1:], [replica_axes + expert_axes], offsets=[offsets], per_rank=layout.per_rank),
        counts=tensor(
            per_replica, [replica_axes, expert_axes], [None, (tiling_of(experts).offsets or [None])[0]], "cpu"
        ),
        demand=tensor(demand, [()], [None], x.device),
        served=tensor(per_replica.sum(axis=0), [()], [None], x.device),
        slots=slots,
        messages=messages,
    )


@lru_cache(maxsize=64)
def _sizes(tiling: Tiling, group: Group) -> Array:
    boxes: list[Any] = [tiling.box_of(rank) for rank in group]
    return np.array([math.prod(box.shape) for box in boxes])


@lru_cache(maxsize=64)
def _token_tiling(mesh: ProcessMesh | None, x: Tiling, shape: tuple[int, ...], expert_axes: Axes) -> Tiling:
    """The tokens as they lie, but sliced along experts' axes that replicate them, or each copy would be served."""
    tiling = Tiling.of(mesh, shape, x.layout.splits, offsets=x.offsets, per_rank=x.layout.per_rank)
    tiling = tiling.with_dim(len(shape) - 1, ())
    for axis in expert_axes:
        layout = tiling.layout
        if axis not in layout.split_axes:
            longest = max(range(len(shape) - 1), key=lambda dim: shape[dim] // ways(layout, layout.splits[dim]))
            tiling = tiling.with_dim(longest, (*layout.splits[longest], axis))
    return tiling
