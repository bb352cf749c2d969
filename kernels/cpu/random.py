"""Drawing rows of random numbers, given the global index at which each starts."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from shardwise.kernels.math.philox import fraction, normal, philox
from shardwise.kernels.math.transcendental import polynomial
from shardwise.kernels.runtime.jit import Array, Function, compiled, inlined

_FEWEST_ESTIMATED = 2**19  # smaller arrays would not repay the compiling of a second loop
_MARGIN = 1e-12  # over ten times the error of the two series together
_ATANH = tuple(2 / n for n in range(1, 17, 2))
_SINE = tuple((-1) ** (n // 2) * (2 * math.pi) ** n / math.factorial(n) for n in range(1, 19, 2))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@cache
def loop(draw: Function) -> Function:
    def draws(key: Array, row_starts: Array, digits: int, out: Array) -> None:
        for i in range(out.shape[0]):
            for k in range(out.shape[1]):
                out[i, k] = draw(key[0], key[1], np.uint64(row_starts[i] + k), digits, out.dtype.type)

    return partial(_normals, compiled(draws)) if draw is normal else compiled(draws)


def _normals(exact: Function, key: Array, row_starts: Array, digits: int, out: Array) -> None:
    """The values of `exact`, whose calls of libm do not vectorise. It makes only those that an estimate leaves open."""
    if out.size < _FEWEST_ESTIMATED or out.dtype != np.float32:
        exact(key, row_starts, digits, out)
        return
    _estimate_normals(key, row_starts, out)
    rows, columns = np.divmod(np.flatnonzero(np.isnan(out)), out.shape[1])
    redone = np.empty((len(rows), 1), out.dtype)
    exact(key, row_starts[rows] + columns, digits, redone)
    out[rows, columns] = redone[:, 0]


@inlined
def _log(x: Any) -> Any:
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    m = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (m - 1) / (m + 1)
    return exponent * math.log(2) + s * polynomial(s * s, _ATANH)


@compiled
def _estimate_normals(key: Array, row_starts: Array, out: Array) -> None:
    """NaN where the estimate is too near the midpoint of two float32 to tell which way the exact value rounds."""
    seed, stream = key[0], key[1]
    for i in range(out.shape[0]):
        start = row_starts[i]
        for k in range(out.shape[1]):
            radius, angle = philox(seed, stream, np.uint64(start + k))
            length = math.sqrt(-2 * _log(1 - fraction(radius, 53, np.float64)))
            turn = abs(fraction(angle, 53, np.float64) - 0.5) - 0.25  # whose sine is the angle's cosine
            cosine = turn * polynomial(turn * turn, _SINE)
            low, high = np.float32(length * (cosine - _MARGIN)), np.float32(length * (cosine + _MARGIN))
            out[i, k] = low if (low == high) & (low != 0) else np.float32(np.nan)
