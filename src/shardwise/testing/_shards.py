"""Splitting arrays into the local shards of simulated ranks, and joining those again, in plain NumPy."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from shardwise.core.tensor.sparse import LocalRows
from shardwise.dist import Array, Box, ProcessMesh, Tiling
from shardwise.dist.comm.transport import REDUCERS
from shardwise.dist.layout.mesh import Coordinate
from shardwise.dist.layout.tiling import DimOffsets


def simulated_mesh(*shape: int) -> ProcessMesh:
    # The names keep plans for simulated jobs apart from those of a real one.
    return ProcessMesh(np.arange(math.prod(shape)).reshape(shape), [f"simulated {axis}" for axis in range(len(shape))])


def ragged_offsets(length: int, count: int, rng: np.random.Generator) -> DimOffsets:
    return (0, *sorted(rng.integers(0, length + 1, count - 1).tolist()), length)


def scattered(whole: Any, tiling: Tiling, rng: np.random.Generator, mixed: bool = True) -> dict[Coordinate, Any]:
    """Each coordinate's shard. If `mixed`, the terms of a partial sum have both signs: (x, 0, 0) hides most faults."""
    layout = tiling.layout
    coordinates = list(np.ndindex(layout.mesh_shape))
    if isinstance(whole, LocalRows):
        return {here: whole.within(tiling.box(here), not any(here[a] for a in layout.partial)) for here in coordinates}
    terms = np.zeros((*layout.sizes(layout.partial), *whole.shape), whole.dtype)
    flat = terms.reshape(math.prod(layout.sizes(layout.partial)), *whole.shape)
    if mixed and whole.dtype.kind in "fi":
        flat[1:] = rng.choice([-2, -1, 1, 2], flat[1:].shape)
    flat[0] = whole - flat[1:].sum(axis=0, dtype=whole.dtype) if flat[1:].any() else whole
    return {
        here: terms[*(here[axis] for axis in layout.partial), ...][_index(tiling.box(here))].copy()
        for here in coordinates
    }


def replicas(shards: Mapping[Coordinate, Array], tiling: Tiling, combine: str) -> list[Array]:
    """The global value, as each replica has it."""
    layout = tiling.layout
    terms: dict[Coordinate, dict[Coordinate, Array]] = {}
    for here, shard in shards.items():
        replica = terms.setdefault(tuple(here[axis] for axis in layout.replicated_axes), {})
        term = replica.setdefault(tuple(here[axis] for axis in layout.partial), np.zeros(tiling.shape, shard.dtype))
        term[_index(tiling.box(here))] = shard
    with np.errstate(all="ignore"):
        return [np.asarray(reduce(REDUCERS[combine], replica.values())) for replica in terms.values()]


def describe_layouts(names: Sequence[str], tilings: Sequence[Tiling | None]) -> str:
    """A line for each tensor that has one."""
    return "".join(f"\n  {name} as {_describe(tiling)}" for name, tiling in zip(names, tilings, strict=True) if tiling)


def _describe(tiling: Tiling) -> str:
    offsets = [
        f", dimension {dim} split at {tiling.dim_offsets(dim)}" for dim, axes in enumerate(tiling.layout.splits) if axes
    ]
    return f"{tiling.layout.placements}{''.join(offsets)}"


def _index(box: Box) -> tuple[Any, ...]:
    return (*(slice(start, start + length) for start, length in zip(box.start, box.shape, strict=True)), ...)
