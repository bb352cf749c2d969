"""The ranks' counts of choices, and what a capacity leaves of them.

Capacity is first come, first served in the global flat order of the ids, in which a rank's ids need not be together.
So they are counted by *segment*: a run that is unbroken in that order. With [2, 4] ids split along dimension 1:

    rank 0 holds    a a . .    segments 0 and 2
    and rank 1      . . b b    segments 1 and 3
"""

import math
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardwise.dist import (
    Array,
    Box,
    Group,
    Piece,
    Tiling,
    all_gather,
    all_to_all,
    device_of,
    get_rank,
    to_device,
    ways,
)
from shardwise.kernels import cpu, is_meta
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.shapes import contiguous


class ChoiceCounts(NamedTuple):
    ids: Array  # this rank's, as int64, on their device; the counts are on the host
    own: Array  # [experts], of those ids
    table: Array  # [ranks of the group, experts], or with `Owners` only this rank's experts
    demand: Array  # [experts], before the capacity


class Owners(NamedTuple):
    """The ranks that split the experts. Each keeps only its own columns of the table of counts.

    That takes more collectives. But with experts in proportion to the ranks, the whole table grows with their square.
    """

    peers: Group  # this rank's replica, which is a stretch of the group
    across: Group  # the ranks of all replicas that have this rank's experts
    offsets: tuple[int, ...]  # the experts' shard offsets

    def gather(self, own: Array, subject: Piece) -> Array:
        """A number for each expert, from its owner."""
        return all_gather(own, np.diff(self.offsets).tolist(), self.peers, subject, "of the experts' totals")

    def messages(self, rows: Array, columns: Array, starts: list[int]) -> tuple[list[Any], list[Any]]:
        """For each peer, its experts within this rank's `rows`; and its segments, from `starts`, within `columns`."""
        return (
            [(peer, rows[:, a:b]) for peer, (a, b) in zip(self.peers, pairwise(self.offsets), strict=True)],
            [(peer, columns[a:b]) for peer, (a, b) in zip(self.peers, pairwise(starts), strict=True)],
        )


def count_choices(
    chosen: Piece, experts: int, group: Group, capacities: Array | None = None, owners: Owners | None = None
) -> ChoiceCounts:
    """Communicates along `group`, the ranks that split the ids. All of them raise if any id is out of range."""
    given: Any = chosen.array
    ids, place = contiguous(given).astype(np.int64, copy=False), group.index(get_rank())
    offsets, order = _segments(chosen.tiling, group, capacities is not None)
    segments = offsets[place + 1] - offsets[place]
    by_segment = ids.reshape(segments, ids.size // max(segments, 1))
    table = own = _count(by_segment, experts)
    if len(group) > 1:
        subject = Piece(None, Tiling.of(chosen.tiling.layout.mesh, (offsets[-1], experts)), table.dtype, chosen.lineage)
    if owners is not None:
        mine, count = slice(*owners.offsets[owners.peers.index(get_rank()) :][:2]), len(owners.peers)
        starts, width = offsets[place - place % count :][: count + 1], mine.stop - mine.start
        table = np.empty((offsets[-1], width), np.int64)
        all_to_all(*owners.messages(own, table, starts), owners.peers, subject)
        sizes = (np.diff(offsets[::count]) * width).tolist()
        table = all_gather(table[starts[0] : starts[-1]], sizes, owners.across, subject).reshape(table.shape)
        if is_meta(ids):
            table[...] = own[:1, mine] if segments else 0
    elif len(group) > 1:
        table = all_gather(table, (np.diff(offsets) * experts).tolist(), group, subject).reshape(offsets[-1], experts)
    demand = table.sum(axis=0) if table.min(initial=0) >= 0 else np.full(table.shape[1], -1)
    demand = demand if owners is None else owners.gather(demand, subject)
    if demand.min(initial=0) < 0:
        raise IndexError(f"an expert's id is out of range; each must be below {experts}, and -1 or more")
    if capacities is None:
        return ChoiceCounts(ids, own[0], table, demand)
    granted, kept = np.empty_like(table), np.empty_like(by_segment)
    cpu.capacity.limit(table[order], capacities if owners is None else capacities[mine], granted)
    table[order] = granted
    if owners is None:
        allowed = table[offsets[place] : offsets[place + 1]]
    else:
        allowed = np.empty_like(own)
        all_to_all(*owners.messages(allowed, table, starts)[::-1], owners.peers, subject, "of the counts allowed")
        allowed = own if is_meta(ids) else allowed
    if not is_meta(ids):
        backend(ids).capacity.prune(by_segment, to_device(allowed, device_of(ids)), kept)
    so_far = np.concatenate([np.zeros((1, table.shape[1]), np.int64), table.cumsum(axis=0)])
    return ChoiceCounts(kept.reshape(ids.shape), allowed.sum(axis=0), np.diff(so_far[offsets], axis=0), demand)


def _count(ids: Array, experts: int) -> Array:
    """[segments, experts], on the host; all -1 if an id is out of range. In a dry run, choices spread evenly."""
    if is_meta(ids):
        return np.tile(np.diff(np.arange(experts + 1) * ids.shape[1] // experts), (len(ids), 1))
    counts = np.empty((len(ids), experts), np.int64, like=ids)
    invalid = backend(ids).capacity.count(ids, counts)
    counts = to_device(counts, "cpu")
    return np.full_like(counts, -1) if invalid else counts


@lru_cache(maxsize=64)
def _segments(tiling: Tiling, group: Group, in_order: bool) -> tuple[list[int], Array]:
    """Where each rank's segments start once gathered, and the gathered positions in global order."""
    layout = tiling.layout
    split = [dim for dim, axes in enumerate(layout.splits) if ways(layout, axes) > 1]
    if not in_order or not split:
        return list(range(len(group) + 1)), np.arange(len(group))
    last, numbers = split[-1], []
    shards = ways(layout, layout.splits[last])
    offsets = [*map(tiling.dim_offsets, range(last)), tuple(range(shards + 1))]
    grid = Tiling.of(layout.mesh, (*tiling.shape[:last], shards), layout.splits[: last + 1], offsets=offsets)
    every, whole = np.arange(math.prod(grid.shape)).reshape(grid.shape), Box.whole(grid.shape)
    for peer in group:
        box: Any = grid.box_of(peer)
        numbers.append(every[box.within(whole)].ravel())
    return [0, *np.cumsum([len(own) for own in numbers]).tolist()], np.argsort(np.concatenate(numbers))
