"""Where each (token, choice) goes: worked out once per layer from one exchange of counts, and reused by backward.

The routed tensor has a row for every choice, ordered by (replica, expert, source rank). Its global shape is fixed,
and only its cuts depend on the data. With experts 0 and 1 on rank 0 and expert 2 on rank 1:

    rank    its tokens' choices    it sends, sorted    it receives, as (expert, source)
    0       2 0 0                  0 0 2               (0, 0) (0, 0) (0, 1) (1, 1)
    1       1 2 0                  0 1 2               (2, 0) (2, 1)
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shardwise.core import Tensor, from_piece, piece_of, tiling_of
from shardwise.dist import (
    Array,
    Axes,
    Group,
    Piece,
    ProcessMesh,
    Tiling,
    all_gather,
    get_rank,
    group_along,
    ways,
)
from shardwise.kernels.cpu import routing

Spans = list[tuple[int, slice]]  # (peer's rank, rows), in the order in which messages match


@dataclass(frozen=True, repr=False)
class Route:
    choices: Tiling  # [..., k], split along every axis that splits the experts
    rows: Tiling  # [tokens * k], the routed side
    counts: Tensor  # [replicas, experts]: the rows of each expert in each replica, held where those rows are
    tokens_per_expert: Tensor  # [experts], replicated
    group: Group  # the ranks that exchange rows
    slots: Array  # [local tokens, k]: each choice's row once this rank's are sorted by expert
    token_spans: Spans
    expert_spans: Spans


def plan_route(mesh: ProcessMesh | None, x: Tensor, choices: Tensor, experts: Tensor) -> Route:
    """`x` [..., width] and `experts` [experts, ...] lend their layouts. Communicates: an all-gather of counts."""
    rank, count = get_rank(), experts.shape[0]
    owners, expert_axes = tiling_of(experts).edges(0), tiling_of(experts).layout.splits[0]
    tiling = _token_tiling(mesh, tiling_of(x), choices.shape, expert_axes)
    layout = tiling.layout
    replica_axes = tuple(axis for axis in layout.split_axes if axis not in expert_axes)
    replicas = ways(layout, replica_axes)
    chosen = piece_of(choices, tiling)

    # sent[replica, source, expert]. A rank outside the mesh moves no rows, and any cuts serve it.
    sent = np.zeros((replicas, len(owners) - 1, count), np.int64)
    group: Group = (rank,)
    slots, token_spans, expert_spans = np.empty((0, 0), np.int64), [], []
    if chosen.array is not None:
        own_counts, slots = routing.sort_choices(chosen.array, count)
        everyone = group_along(mesh, replica_axes + expert_axes, rank)
        subject = chosen._replace(tiling=Tiling.of(mesh, sent.shape, [replica_axes, expert_axes, ()]))
        sent = all_gather(own_counts, [count] * len(everyone), everyone, subject).reshape(sent.shape)
        group = group_along(mesh, expert_axes, rank)
        replica, place = divmod(everyone.index(rank), len(group))
        destinations = np.repeat(group, np.diff(owners)).tolist()
        token_spans = _spans(destinations, own_counts)
        arriving = sent[replica, :, owners[place] : owners[place + 1]].T
        expert_spans = _spans(list(group) * len(arriving), arriving)

    per_replica = sent.sum(axis=1)
    before = [0, *np.cumsum(per_replica).tolist()]
    cuts = (*(before[r * count + first] for r in range(replicas) for first in owners[:-1]), math.prod(choices.shape))

    def tensor(whole: Array, splits: list[Axes], edges: list[tuple[int, ...] | None]) -> Tensor:
        target = Tiling.of(mesh, whole.shape, splits, cuts=edges, per_rank=layout.per_rank)
        box = target.box_of(rank)
        local = None if box is None else whole[box.within(box._replace(start=(0,) * whole.ndim))]
        return from_piece(Piece(local, target, whole.dtype, chosen.lineage))

    return Route(
        choices=tiling,
        rows=Tiling.of(mesh, cuts[-1:], [replica_axes + expert_axes], cuts=[cuts], per_rank=layout.per_rank),
        counts=tensor(per_replica, [replica_axes, expert_axes], [None, (tiling_of(experts).cuts or [None])[0]]),
        tokens_per_expert=tensor(per_replica.sum(axis=0), [()], [None]),
        group=group,
        slots=slots,
        token_spans=token_spans,
        expert_spans=expert_spans,
    )


@lru_cache(maxsize=64)
def _token_tiling(mesh: ProcessMesh | None, x: Tiling, shape: tuple[int, ...], expert_axes: Axes) -> Tiling:
    """The tokens as they lie, but sliced along experts' axes that replicate them, or each copy would be served."""
    tiling = Tiling.of(mesh, shape, x.layout.splits, cuts=x.cuts, per_rank=x.layout.per_rank)
    tiling = tiling.with_dim(len(shape) - 1, ())
    for axis in expert_axes:
        layout = tiling.layout
        if axis not in layout.split_axes:
            longest = max(range(len(shape) - 1), key=lambda dim: shape[dim] // ways(layout, layout.splits[dim]))
            tiling = tiling.with_dim(longest, (*layout.splits[longest], axis))
    return tiling


def _spans(peers: list[int], counts: Array) -> Spans:
    edges = itertools.accumulate(counts.ravel().tolist(), initial=0)
    return [(peer, slice(*span)) for peer, span in zip(peers, itertools.pairwise(edges), strict=True)]
