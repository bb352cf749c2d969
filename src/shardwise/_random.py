"""Random numbers. Each draw takes the next stream of a generator, and is the same on any layout."""

from numbers import Integral

import numpy as np
from numpy.typing import DTypeLike

from shardwise._creation import Lengths, created
from shardwise.core._tensor import Tensor
from shardwise.core.parameter import Initializer
from shardwise.core.registry import ops
from shardwise.dist.layout import Array
from shardwise.dist.mesh import ProcessMesh
from shardwise.dist.placements import Placements


class Generator:
    """A seed, and a count of the draws made so far.

    All ranks must draw from the default generator alike. A draw that only some ranks make needs one of its own.
    """

    _seed: int
    _draws: int

    def __init__(self, seed: int = 0) -> None:
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> None:
        """Start again from `seed`, which is taken modulo 2**64."""
        if not isinstance(seed, Integral):
            raise TypeError(f"manual_seed: the seed must be an integer, got {seed!r}")
        self._seed, self._draws = int(seed) % 2**64, 0


_default = Generator()


def manual_seed(seed: int) -> None:
    """Seed the default generator, which starts at 0. Every rank passes the same seed."""
    _default.manual_seed(seed)


def uniform(generator: Generator | None = None) -> Initializer:
    """Draws in [0, 1). The stream is taken now, so it does not matter when, or whether, they are made."""
    key = _next_key(generator)
    return lambda template: ops._uniform(template, key)


def normal(generator: Generator | None = None) -> Initializer:
    key = _next_key(generator)
    return lambda template: ops._normal(template, key)


def rand(
    shape: Lengths,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Uniform draws in [0, 1)."""
    return created("rand", uniform(generator), shape, dtype, mesh, placements, device, requires_grad)


def randn(
    shape: Lengths,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Standard normal draws."""
    return created("randn", normal(generator), shape, dtype, mesh, placements, device, requires_grad)


def _next_key(generator: Generator | None) -> Array:
    generator = _default if generator is None else generator
    if not isinstance(generator, Generator):
        raise TypeError(f"generator must be a shardwise.Generator, got {generator!r}")
    generator._draws += 1
    return np.array([generator._seed, generator._draws], np.uint64)
