"""Scalar forms of the ufuncs that the CPU takes from NumPy, where numba.cuda cannot compile the ufunc itself."""

import math
from typing import Any

import numpy as np

from shardwise.kernels.math import libm
from shardwise.kernels.runtime.jit import Function, inlined


@inlined
def _is_infinite(x: Any) -> bool:
    return math.isinf(x)


@inlined
def _is_finite(x: Any) -> bool:
    return math.isfinite(x)


@inlined
def _floor_divide(x: Any, y: Any) -> Any:
    return x // y


@inlined
def _remainder(x: Any, y: Any) -> Any:
    return x % y


@inlined
def _float_remainder(x: Any, y: Any) -> Any:
    """On a GPU `%` is `x - floor(x / y) * y`, which is far off for a large quotient, whereas fmod is exact."""
    zero, rest = type(x)(0), libm.fmod(x, y)
    if rest == zero:
        return math.copysign(zero, y)
    return rest + y if (rest < zero) != (y < zero) else rest


@inlined
def _float_floor_divide(x: Any, y: Any) -> Any:
    zero, rest = type(x)(0), libm.fmod(x, y)
    if y == zero:
        return x / y
    whole = (x - rest) / y - type(x)(rest != zero and (rest < zero) != (y < zero))
    return math.copysign(zero, x / y) if whole == zero else _nearest(whole)


@inlined
def _nearest(x: Any) -> Any:
    """Halves go to the even neighbour."""
    half, low = type(x)(0.5), libm.floor(x)
    is_odd = libm.floor(low * half) != low * half
    return math.copysign(low + type(x)(1) if x - low > half or (x - low == half and is_odd) else low, x)


@inlined
def round_fraction(x: Any, factor: Any) -> Any:
    return type(x)(_nearest(x * factor)) / factor


@inlined
def round_multiple(x: Any, factor: Any) -> Any:
    return type(x)(_nearest(x / factor)) * factor


INTEGER_FORMS: dict[Function, Function] = {np.floor_divide: _floor_divide, np.remainder: _remainder}
SCALAR_FORMS: dict[Function, Function] = {
    np.expm1: libm.expm1,
    np.log1p: libm.log1p,
    np.floor: libm.floor,
    np.ceil: libm.ceil,
    np.trunc: libm.trunc,
    np.isinf: _is_infinite,
    np.isfinite: _is_finite,
    np.floor_divide: _float_floor_divide,
    np.remainder: _float_remainder,
}
