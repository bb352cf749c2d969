"""Random numbers. Each draw takes the next stream of a generator, and is the same on any layout."""

import hashlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise._functions.creation import created, like
from shardwise._functions.operands import Lengths
from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.parallel.agreement import agree_on
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import INTEGERS
from shardwise.core.tensor.parameter import Initializer
from shardwise.core.tensor.state import StateDict
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placements
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.process import this_process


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

    def state_dict(self) -> dict[str, int]:
        """JSON values, which hold for any mesh."""
        return StateDict(self, seed=self._seed, draws=self._draws)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        with naming("Generator.load_state_dict", state=state):
            if state.keys() != {"seed", "draws"} or not all(
                isinstance(n, Integral) and 0 <= n < 2**64 for n in state.values()
            ):
                raise ValueError("the state must come from a Generator")
        self._seed, self._draws = int(state["seed"]), int(state["draws"])


def _advance(generator: Generator) -> Array:
    generator._draws += 1
    return np.array([generator._seed, generator._draws], np.uint64)


default_generator = Generator()
"""The generator of every draw that is given none. `manual_seed` seeds it."""
this_process.random_state = lambda: (default_generator._seed, default_generator._draws)
# Where draws get their (seed, stream). `recompute` replays keys, and a pipeline gives each pass its own.
key_source: ContextVar[Callable[[Generator], Array]] = ContextVar("key_source", default=_advance)


def manual_seed(seed: int) -> None:
    """Seed the default generator, which starts at 0. Every rank passes the same seed."""
    default_generator.manual_seed(seed)


def uniform(generator: Generator | None = None) -> Initializer:
    """Draws in [0, 1). The stream is taken now, so it does not matter when, or whether, they are made."""
    key = next_key(generator)
    return lambda template: ops._uniform(template, key)


def normal(generator: Generator | None = None) -> Initializer:
    key = next_key(generator)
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
    return _drawn("rand", ops._uniform, generator, shape, dtype, mesh, placements, device, requires_grad)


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
    return _drawn("randn", ops._normal, generator, shape, dtype, mesh, placements, device, requires_grad)


def rand_like(x: Tensor, *, generator: Generator | None = None) -> Tensor:
    """Uniform draws with the shape, dtype and splits of `x`."""
    with naming("rand_like", x=x):
        return uniform(generator)(like(x))


def randn_like(x: Tensor, *, generator: Generator | None = None) -> Tensor:
    """Standard normal draws with the shape, dtype and splits of `x`."""
    with naming("randn_like", x=x):
        return normal(generator)(like(x))


def randint(
    low: int,
    high: int,
    shape: Lengths,
    *,
    dtype: DTypeLike = np.int64,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Uniform integers from `low` up to but not including `high`, which may be at most 2**32 apart."""

    def fill(template: Tensor, key: Array) -> Tensor:
        if template.dtype not in INTEGERS or not isinstance(low, Integral) or not isinstance(high, Integral):
            raise TypeError("low, high and dtype must be integers")
        limits = np.iinfo(template.dtype)
        if not limits.min <= low < high <= min(limits.max + 1, int(low) + 2**32):
            raise ValueError(f"low={low} must be below high={high} by at most 2**32, and the draws must fit the dtype")
        offsets = (ops._uniform(like(template, np.float64), key) * (int(high) - int(low))).astype(np.int64)
        return offsets.astype(template.dtype) + int(low)

    return _drawn("randint", fill, generator, shape, dtype, mesh, placements, device, False)


def _drawn(name: str, fill: Callable[[Tensor, Array], Tensor], generator: Generator | None, *form: Any) -> Tensor:
    key = next_key(generator)
    result = created(name, lambda template: fill(template, key), *form)
    if result.process_mesh is not None:
        agree_on(name, result.process_mesh, [result], key.tolist())
    return result


def next_key(generator: Generator | None) -> Array:
    generator = default_generator if generator is None else generator
    if not isinstance(generator, Generator):
        raise TypeError(f"generator must be a shardwise.Generator, got {generator!r}")
    return key_source.get()(generator)


def branch(key: Array, *path: int) -> setting:
    """Within this block, the default generator's draws depend only on `key` and `path`, and leave it as it is."""
    own, outer = Generator(_mixed(key, path)), key_source.get()
    return setting(key_source, lambda generator: outer(own if generator is default_generator else generator))


def salted(*path: int) -> setting:
    """Within this block, ranks that pass different paths draw different numbers, yet advance generators alike."""
    outer = key_source.get()
    return setting(key_source, lambda generator: np.array([_mixed(outer(generator), path), 0], np.uint64))


def _mixed(key: Array, path: tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr([*key.tolist(), *path]).encode(), digest_size=8).digest())
