"""Vectorised reductions of one contiguous row, for the fused kernels to call."""

from typing import Any

import numpy as np

from shardwise.kernels.math.transcendental import with_float32_form
from shardwise.kernels.runtime.jit import Array, inlined, summing


@summing
def line_sum(line: Array) -> Any:
    total = line.dtype.type(0)
    for k in range(line.size):
        total += line[k]
    return total


@summing
def line_dot(a: Array, b: Array) -> Any:
    total = a.dtype.type(0)
    for k in range(a.size):
        total += a[k] * b[k]
    return total


@inlined
def ordered(bits: Any) -> Any:
    """Between the bits of a float32 and an integer that sorts as the float does. It is its own inverse."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


def _line_max32(line: Array) -> Any:
    # LLVM vectorises a maximum of floats only if told that there is no NaN, but always one of integers.
    best = ordered(np.float32(-np.inf).view(np.int32))
    for k in range(line.size):
        best = max(best, ordered(np.float32(line[k]).view(np.int32)))
    return np.int32(ordered(best)).view(np.float32)


@with_float32_form(_line_max32)
def line_max(line: Array) -> Any:
    """The largest entry, as a shift for exp: a NaN may be passed over, since exp will still spread it."""
    best = -np.inf
    for k in range(line.size):
        best = max(best, line[k])
    return best
