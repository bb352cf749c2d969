"""Reductions over any set of axes. An empty input gives the identity, as an empty shard must."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.kernels import cpu
from shardwise.kernels.cpu.halves import computed_in
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array, Function
from shardwise.kernels.runtime.shapes import around, contiguous


def total(x: Array, axes: Sequence[int], out: Array) -> None:
    _reduce(scalar.add, backend(x).reduce.accumulator(out.dtype).type(0), x, axes, out)


def total_of_squares(x: Array, axes: Sequence[int], out: Array) -> None:
    if sorted(axes) == list(range(x.ndim - len(axes), x.ndim)):
        backend(x).reduce.square_sum(x, out.ravel())
        return
    squares = np.empty(x.shape, out.dtype, like=out)
    backend(x).elementwise.apply(scalar.square, squares, x)
    total(squares, axes, out)


def product(x: Array, axes: Sequence[int], out: Array) -> None:
    _reduce(scalar.multiply, backend(x).reduce.accumulator(out.dtype).type(1), x, axes, out)


def largest(x: Array, axes: Sequence[int], out: Array) -> None:
    _reduce(scalar.maximum, _limits(computed_in(x.dtype))[0], x, axes, out)


def smallest(x: Array, axes: Sequence[int], out: Array) -> None:
    _reduce(scalar.minimum, _limits(computed_in(x.dtype))[1], x, axes, out)


def running(x: Array, axis: int, backwards: bool, start: Any, out: Array) -> None:
    """The sums so far along `axis`, from either end, on top of `start`."""
    if not out.size:
        return
    if backend(x) is cpu and x.dtype in (np.float32, np.float64) and out.dtype == x.dtype:
        lines = around(contiguous(x), axis)
        totals = np.empty((len(lines), lines.shape[2]))
        totals.ravel()[...] = np.ravel(start)
        cpu.reduce.running_sums(lines, backwards, totals, around(out, axis))
        return
    source, target = (np.flip(x, axis), np.flip(out, axis)) if backwards else (x, out)
    with np.errstate(all="ignore"):
        target[...] = np.cumsum(source, axis, backend(x).reduce.accumulator(out.dtype)) + start


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    return (dtype.type(-np.inf), dtype.type(np.inf)) if dtype.kind == "f" else (np.False_, np.True_)


def _reduce(combine: Function, identity: Any, x: Array, axes: Sequence[int], out: Array) -> None:
    fold, (*earlier, (_, length, after)) = backend(x).reduce.fold, _passes(x.shape, tuple(axes))
    for size, span, inner in earlier:
        result = np.empty(size, computed_in(out.dtype), like=out)
        fold(combine, identity, x.ravel(), span, inner, result)
        x = result
    fold(combine, identity, x.ravel(), length, after, out.ravel())


@lru_cache(maxsize=1024)
def _passes(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """For each run of neighbouring axes, last first: the size of its result, its own, and that of what follows it."""
    runs: list[list[int]] = []
    for axis in sorted(axes):
        if runs and runs[-1][1] == axis:
            runs[-1][1] += 1
        else:
            runs.append([axis, axis + 1])
    passes = []
    for start, stop in reversed(runs or [[0, 0]]):
        length, after = math.prod(shape[start:stop]), math.prod(shape[stop:])
        shape = shape[:start] + shape[stop:]
        passes.append((math.prod(shape), length, after))
    return passes
