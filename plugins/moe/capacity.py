"""The ranks' counts of choices, from one all-gather, and what a capacity leaves of them.

Capacity is first come, first served in the global flat order of the ids, in which a rank's ids need not be together.
So they are counted by *stretch*: a run that is unbroken in that order. With [2, 4] ids split along dimension 1:

    rank 0 holds    a a . .    stretches 0 and 2
    and rank 1      . . b b    stretches 1 and 3
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwise.dist import Array, Box, Group, Piece, Tiling, all_gather, device_of, get_rank, to_device, ways
from shardwise.kernels.cpu import capacity as loops
from shardwise.kernels.runtime.devices import on
from shardwise.kernels.runtime.shapes import contiguous


class Tally(NamedTuple):
    ids: Array  # this rank's, as int64, on their device; the counts are on the host
    counts: Array  # [ranks of the group, experts]
    demand: Array  # [experts], before the capacity


def tally(chosen: Piece, experts: int, group: Group, capacities: Array | None = None) -> Tally:
    """Communicates along `group`, the ranks that split the ids. All of them raise if any id is out of range."""
    given: Any = chosen.array
    ids, place = contiguous(given).astype(np.int64, copy=False), group.index(get_rank())
    dim_offsets, order = _stretches(chosen.tiling, group, capacities is not None)
    own = np.empty((dim_offsets[place + 1] - dim_offsets[place], experts), np.int64, like=ids)
    by_stretch = ids.reshape(len(own), ids.size // max(len(own), 1))
    strays = on(ids).capacity.count(by_stretch, own)
    own = to_device(own, "cpu")
    if strays:
        own[:] = -1
    subject = Piece(None, Tiling.of(chosen.tiling.layout.mesh, (dim_offsets[-1], experts)), own.dtype, chosen.lineage)
    table = all_gather(own, (np.diff(dim_offsets) * experts).tolist(), group, subject).reshape(dim_offsets[-1], experts)
    if table.min(initial=0) < 0:
        raise IndexError(f"an expert's id is out of range; each must be below {experts}, and -1 or more")
    demand = table.sum(axis=0)
    if capacities is None:
        return Tally(ids, table, demand)
    granted, kept = np.empty_like(table), np.empty_like(by_stretch)
    loops.limit(table[order], capacities, granted)
    table[order] = granted
    on(ids).capacity.prune(
        by_stretch, to_device(table[dim_offsets[place] : dim_offsets[place + 1]], device_of(ids)), kept
    )
    so_far = np.concatenate([np.zeros((1, experts), np.int64), table.cumsum(axis=0)])
    return Tally(kept.reshape(ids.shape), np.diff(so_far[dim_offsets], axis=0), demand)


@lru_cache(maxsize=64)
def _stretches(tiling: Tiling, group: Group, in_order: bool) -> tuple[list[int], Array]:
    """Where each rank's stretches start once gathered, and the gathered positions in global order."""
    layout = tiling.layout
    split = [dim for dim, axes in enumerate(layout.splits) if ways(layout, axes) > 1]
    if not in_order or not split:
        return list(range(len(group) + 1)), np.arange(len(group))
    last, numbers = split[-1], []
    pieces = ways(layout, layout.splits[last])
    offsets = [*map(tiling.dim_offsets, range(last)), tuple(range(pieces + 1))]
    grid = Tiling.of(layout.mesh, (*tiling.shape[:last], pieces), layout.splits[: last + 1], offsets=offsets)
    every, whole = np.arange(math.prod(grid.shape)).reshape(grid.shape), Box.whole(grid.shape)
    for peer in group:
        box: Any = grid.box_of(peer)
        numbers.append(every[box.within(whole)].ravel())
    return [0, *np.cumsum([len(own) for own in numbers]).tolist()], np.argsort(np.concatenate(numbers))
