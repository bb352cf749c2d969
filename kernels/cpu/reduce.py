"""Reductions over any set of axes. An empty input gives the identity, as an empty shard must."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.kernels import scalar
from shardwise.kernels.jit import Array, Function, compiled, summing


def total(x: Array, axes: Sequence[int], out: Array) -> None:
    _reduce(_add, accumulator(out.dtype).type(0), x, axes, out)


def product(x: Array, axes: Sequence[int], out: Array) -> None:
    with np.errstate(all="ignore"):
        out[...] = x.prod(tuple(axes), accumulator(out.dtype)).reshape(out.shape)


def running(x: Array, axis: int, backwards: bool, start: Any, out: Array) -> None:
    """The sums so far along `axis`, from either end, on top of `start`."""
    source, target = (np.flip(x, axis), np.flip(out, axis)) if backwards else (x, out)
    with np.errstate(all="ignore"):
        target[...] = np.cumsum(source, axis, accumulator(out.dtype)) + start


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Long sums of floats are kept in float64, so that how a dimension is split barely shows in the result."""
    return dtype if dtype.kind in "iu" else np.dtype(np.float64)


def largest(x: Array, axes: Sequence[int], out: Array) -> None:
    _reduce(_maximum, _limits(x.dtype)[0], x, axes, out)


def smallest(x: Array, axes: Sequence[int], out: Array) -> None:
    _reduce(_minimum, _limits(x.dtype)[1], x, axes, out)


def square_sum(x: Array, out: Array) -> None:
    _square_sum(x.ravel(), out)


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    return (dtype.type(-np.inf), dtype.type(np.inf)) if dtype.kind == "f" else (np.False_, np.True_)


def _reduce(loop: Function, identity: Any, x: Array, axes: Sequence[int], out: Array) -> None:
    *earlier, (_, length, after) = _passes(x.shape, tuple(axes))
    for size, span, inner in earlier:
        result = np.empty(size, out.dtype)
        loop(x.ravel(), span, np.empty(inner, identity.dtype), identity, result)
        x = result
    loop(x.ravel(), length, np.empty(after, identity.dtype), identity, out.ravel())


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


def _folding(combine: Function, fold_line: Function) -> Function:
    def fold(x: Array, length: int, running: Array, identity: Any, out: Array) -> None:
        after = running.size
        if after == 1:
            for i in range(out.size):
                out[i] = fold_line(x[i * length : (i + 1) * length], identity)
        elif after > 1:
            for i in range(out.size // after):
                for k in range(after):
                    running[k] = identity
                # Four rows at a time, since widening each term to the running dtype is most of the cost.
                for j in range(0, length - 3, 4):
                    a = x[(i * length + j) * after :]
                    b, c, d = a[after:], a[2 * after :], a[3 * after :]
                    for k in range(after):
                        running[k] = combine(running[k], combine(combine(a[k], b[k]), combine(c[k], d[k])))
                for j in range(length - length % 4, length):
                    line = x[(i * length + j) * after :]
                    for k in range(after):
                        running[k] = combine(running[k], line[k])
                for k in range(after):
                    out[i * after + k] = running[k]

    return compiled(fold, combine.__name__)


@summing
def _add_line(line: Array, result: Any) -> Any:
    for k in range(line.size):
        result += line[k]
    return result


@summing
def _maximum_line(line: Array, result: Any) -> Any:
    for k in range(line.size):
        result = scalar.maximum(result, line[k])
    return result


@summing
def _minimum_line(line: Array, result: Any) -> Any:
    for k in range(line.size):
        result = scalar.minimum(result, line[k])
    return result


@summing
def _add_squares(line: Array) -> float:
    result = 0.0
    for k in range(line.size):
        result += np.float64(line[k]) * np.float64(line[k])
    return result


@compiled
def _square_sum(x: Array, out: Array) -> None:
    out[0] = _add_squares(x)


_add = _folding(scalar.add, _add_line)
_maximum = _folding(scalar.maximum, _maximum_line)
_minimum = _folding(scalar.minimum, _minimum_line)
