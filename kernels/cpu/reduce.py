"""Folding the middle dimension of [before, length, after]."""

from typing import Any

import numpy as np

from shardwise.kernels.cpu.halves import FLOAT32, as_bits, convert, number, unrounded, widened
from shardwise.kernels.cpu.lines import ordered
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, Function, compiled, inlined, summing

_INFINITY = 0x7F800000  # as `ordered` gives it; that of minus infinity is its complement


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Long sums of floats are kept in float64, so that how a dimension is split barely shows in the result."""
    return dtype if dtype.kind in "iu" else np.dtype(np.float64)


def fold(combine: Function, identity: Any, x: Array, length: int, after: int, out: Array) -> None:
    """The arrays are flat, and either may hold 16-bit floats."""
    result = unrounded(out)
    if combine is scalar.multiply and after == 1 and result.dtype.kind == "f":
        _products(as_bits(x), length, result)
    elif combine is scalar.multiply:  # in the order of NumPy, on which it depends whether a product overflows
        with np.errstate(all="ignore"):
            result[...] = widened(x).reshape(out.size // max(after, 1), length, after).prod(1, identity.dtype).ravel()
    else:
        loop = (_FLOAT32_LOOPS if identity.dtype == FLOAT32 else _LOOPS)[combine]
        loop(as_bits(x), length, np.empty(after, identity.dtype), identity, result)
    if result is not out:
        convert(result, out)


@compiled
def running_sums(x: Array, backwards: bool, totals: Array, out: Array) -> None:
    """Of floats, on top of `totals`, which is [before, after] and is used up."""
    before, length, after = x.shape
    for i in range(before):
        total = totals[i, 0]
        for step in range(length):
            j = np.uintp(length - 1 - step if backwards else step)
            if after == 1:
                total += x[i, j, 0]
                out[i, j, 0] = total
            else:
                for k in range(after):
                    totals[i, k] += x[i, j, k]
                    out[i, j, k] = totals[i, k]


def square_sum(x: Array, out: Array) -> None:
    """Of each of as many equal stretches of `x` as the flat `out` has elements."""
    _square_sum(as_bits(x).ravel(), x.size // max(out.size, 1), out)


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
                        first = combine(number(a[k], identity), number(b[k], identity))
                        second = combine(number(c[k], identity), number(d[k], identity))
                        running[k] = combine(running[k], combine(first, second))
                for j in range(length - length % 4, length):
                    line = x[(i * length + j) * after :]
                    for k in range(after):
                        running[k] = combine(running[k], number(line[k], identity))
                for k in range(after):
                    out[i * after + k] = running[k]

    return compiled(fold)


@summing
def _add_line(line: Array, result: Any) -> Any:
    for k in range(line.size):
        result += number(line[k], result)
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


@inlined
def _extremes(line: Array, like: Any) -> tuple[Any, Any]:
    """The least and the greatest of float32 or narrower. Only integers vectorise, and there a NaN is at either end."""
    low, high = np.int32(_INFINITY), np.int32(~_INFINITY)
    for k in range(line.size):
        key = ordered(np.float32(number(line[k], like)).view(np.int32))
        low, high = min(low, key), max(high, key)
    if low < ~_INFINITY or high > _INFINITY:
        return np.float32(np.nan), np.float32(np.nan)
    return np.int32(ordered(low)).view(np.float32), np.int32(ordered(high)).view(np.float32)


@inlined
def _least(line: Array, identity: Any) -> Any:
    return _extremes(line, identity)[0]


@inlined
def _greatest(line: Array, identity: Any) -> Any:
    return _extremes(line, identity)[1]


@summing
def _add_squares(line: Array) -> float:
    result = 0.0
    for k in range(line.size):
        term = np.float64(number(line[k], result))
        result += term * term
    return result


@compiled
def _square_sum(x: Array, length: int, out: Array) -> None:
    for i in range(out.size):
        out[i] = _add_squares(x[i * length : (i + 1) * length])


@summing
def _multiply_line(line: Array) -> float:
    result = 1.0
    for k in range(line.size):
        result *= number(line[k], result)
    return result


@compiled
def _products(x: Array, length: int, out: Array) -> None:
    """A line is taken again in NumPy's order if it has left the range: a zero, say, may come before the overflow."""
    for i in range(out.size):
        line = x[i * length : (i + 1) * length]
        result = _multiply_line(line)
        if not 0 < abs(result) < np.inf:
            result = 1.0
            for k in range(length):
                result *= number(line[k], result)
        out[i] = result


_LOOPS = {
    scalar.add: _folding(scalar.add, _add_line),
    scalar.maximum: _folding(scalar.maximum, _maximum_line),
    scalar.minimum: _folding(scalar.minimum, _minimum_line),
}
_FLOAT32_LOOPS = {scalar.maximum: _folding(scalar.maximum, _greatest), scalar.minimum: _folding(scalar.minimum, _least)}
