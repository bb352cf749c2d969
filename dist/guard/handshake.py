"""What ranks compare before a collective. Source lines are no part of it: they only go into reports."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwise.dist.guard.fingerprint import stable_hash
from shardwise.dist.layout.mesh import Group
from shardwise.dist.layout.tiling import Layout, Piece, Shape, Tiling
from shardwise.dist.runtime.process import this_process

NOTHING = Piece(None, Tiling.of(None, ()), np.dtype(np.uint8))  # the subject of a collective that is about no tensor


class Header(NamedTuple):
    """Six 64-bit numbers, which must be equal on all ranks of the group."""

    signature: int  # of the kind of collective, its group, and the tensor's shape, dtype and placements
    lineage: int  # 0 if this rank cannot know it, being outside the tensor's mesh
    data: int
    replicas: int
    seed: int  # of the default generator
    draws: int


class Handshake(NamedTuple):
    """A collective, as a rank describes it to the guard and to a trace."""

    kind: str
    group: Group
    subject: Piece  # the tensor that it is about
    purpose: str = ""  # such as "to [Replicate()]"
    sizes: Any = None  # of the buffers, where all ranks must pass the same
    data: int = 0  # a fingerprint of what all ranks must pass alike
    replicas: int = 0  # a fingerprint of the blocks that all ranks must hold alike

    def header(self) -> tuple[int, ...]:
        """The fields of a `Header`, as a plain tuple, which is cheaper to make."""
        _, tiling, dtype, lineage, _ = self.subject
        signature = _signature(self.kind, self.group, tiling.layout, tiling.shape, dtype, self.purpose, self.sizes)
        return signature, lineage, self.data, self.replicas, *this_process.random_state()

    def __str__(self) -> str:
        _, tiling, dtype, *_ = self.subject
        if not tiling.shape and tiling.layout.mesh is None:
            return f"{self.kind} {self.purpose}".strip()
        placed = f" as {tiling.layout.placements}" if tiling.layout.mesh else ""
        return f"{self.kind} of {dtype}{list(tiling.shape)}{placed} {self.purpose}".strip()


@lru_cache(maxsize=4096)
def _signature(
    kind: str, group: Group, layout: Layout, shape: Shape, dtype: np.dtype[Any], purpose: str, sizes: Any
) -> int:
    numbers = [*map(int, shape), -1, *map(int, np.ravel(() if sizes is None else sizes))]
    return stable_hash(repr((kind, group, layout.splits, layout.partial, dtype.name, purpose, numbers)))
