"""Reshards between a mesh and a sub-mesh of it.

A sub-mesh may be the same on all ranks, as `mesh[0]` is. But `mesh["tp"]` stands for one of several parallel
sub-meshes, each through its own ranks. Those are replicas of each other along the parent's other axes.
"""

from functools import lru_cache

import numpy as np

from shardwise.dist.guard.fingerprint import stable_hash
from shardwise.dist.layout.mesh import Axes, ProcessMesh, coordinate_of, group_along
from shardwise.dist.layout.tiling import Tiling
from shardwise.dist.runtime.world import current_transport, get_rank, ranks_of


@lru_cache(maxsize=256)
def crosses_an_edge(source: Tiling, target: Tiling) -> bool:
    """Whether one mesh lies within the other, and the ranks outside it take part."""
    origin, destination = source.layout.mesh, target.layout.mesh
    if origin is None or destination is None:
        return False
    senders, receivers = {*origin.process_ids}, {*destination.process_ids}
    if not receivers < senders:
        return senders < receivers
    holders: set[int] = set()
    for rank in receivers:
        if rank not in holders:
            holders.update(group_along(origin, source.layout.split_axes, rank))
    return not holders <= receivers


def parallel_axes(submesh: ProcessMesh, parent: ProcessMesh) -> Axes | None:
    """The parent's axes along which each rank's sub-mesh runs, or None if all have the same one. It communicates."""
    transport, group, axes = current_transport.get(), ranks_of(parent), _axes_through(submesh, parent, get_rank())
    own = [stable_hash(repr(submesh.mesh.tolist())), 0 if axes is None else stable_hash(repr(axes)) | 1]
    found = np.empty((len(group), 2), np.uint64)
    with transport.guard.lock(group):
        transport.all_gather(np.array(own, np.uint64), found.ravel(), [2] * len(group), group)
    is_same, is_parallel = (found == found[0]).all(axis=0)
    if is_same:
        return None
    if is_parallel and axes is not None:
        return axes
    raise ValueError(
        f"the ranks name different sub-meshes, this one {submesh}, which do not run along the same axes of {parent}; "
        f"use one that is the same on all, such as mesh[0], or take it by name, as in mesh[{parent.dim_names[-1]!r}]"
    )


def on_parent(tiling: Tiling, parent: ProcessMesh, axes: Axes) -> Tiling:
    """The same blocks, for a tiling on each of the sub-meshes along `axes`."""
    splits = [tuple(axes[axis] for axis in own) for own in tiling.layout.splits]
    return Tiling.of(parent, tiling.shape, splits, [axes[axis] for axis in tiling.layout.partial], tiling.offsets)


@lru_cache(maxsize=256)
def _axes_through(submesh: ProcessMesh, parent: ProcessMesh, rank: int) -> Axes | None:
    """Those of the parent that, taken by name on `rank`, would give the sub-mesh."""
    grid, axes = submesh.mesh, list[int]()
    corner = np.array(coordinate_of(parent, int(grid.flat[0])))
    for axis, length in enumerate(grid.shape):
        moved = np.array(coordinate_of(parent, int(grid.take(min(1, length - 1), axis).flat[0]))) != corner
        fitting = [n for n in range(parent.ndim) if parent.shape[n] == length and moved[n] == (length > 1)]
        axes += [n for n in fitting if n not in axes][:1]
    is_whole = len(axes) == grid.ndim and list(group_along(parent, tuple(axes), rank)) == submesh.process_ids
    return tuple(axes) if is_whole else None
