"""Folding the middle dimension of [before, length, after]."""

from typing import Any

import numpy as np

from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, Function, compiled, summing


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Long sums of floats are kept in float64, so that how a dimension is split barely shows in the result."""
    return dtype if dtype.kind in "iu" else np.dtype(np.float64)


def fold(combine: Function, identity: Any, x: Array, length: int, after: int, out: Array) -> None:
    """The arrays are flat."""
    if combine is scalar.multiply:  # in the order of NumPy, on which it depends whether a product overflows
        with np.errstate(all="ignore"):
            out[...] = x.reshape(out.size // max(after, 1), length, after).prod(1, identity.dtype).ravel()
    else:
        _LOOPS[combine](x, length, np.empty(after, identity.dtype), identity, out)


def square_sum(x: Array, out: Array) -> None:
    _square_sum(x.ravel(), out)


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

    return compiled(fold)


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


_LOOPS = {
    scalar.add: _folding(scalar.add, _add_line),
    scalar.maximum: _folding(scalar.maximum, _maximum_line),
    scalar.minimum: _folding(scalar.minimum, _minimum_line),
}
