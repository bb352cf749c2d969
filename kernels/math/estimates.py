"""NumPy's ufuncs on float32, in forms that vectorise where NumPy calls libm for each element.

Each works in float64, where a short Taylor series leaves the result within one unit in the last place. Each may give up
by returning NaN, and its caller then asks NumPy. So none needs a branch for huge or special arguments.
"""

import math
from typing import Any

import numpy as np

from shardwise.kernels.math.transcendental import polynomial
from shardwise.kernels.runtime.jit import Function, inlined

f32, f64, i64 = np.float32, np.float64, np.int64

_LN2, _LOG10_E, _TAN_EIGHTH = math.log(2), 1 / math.log(10), math.tan(math.pi / 8)
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28  # has so few bits that its product with a count of turns is exact
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what `math.pi` lacks
_ROUNDER = 1.5 * 2**52  # adding it rounds to an integer, which is left in the low bits
_SQRT_HALF_BITS = int(f64(math.sqrt(0.5)).view(i64))
_LARGEST_ANGLE = _LARGEST_QUOTIENT = 2.0**21
_LARGEST_EXPONENT = 200.0  # beyond the range of float32, and within that of float64

_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 9))
_SINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(1, 15, 2))
_ARCTAN = tuple((-1) ** (n // 2) / n for n in range(1, 19, 2))
_ATANH = tuple(2 / n for n in range(1, 13, 2))


@inlined
def _exp_parts(x: Any) -> tuple[Any, Any]:
    """(s, e) such that exp(x) = s + s * e, where s is a power of two."""
    x = -_LARGEST_EXPONENT if x < -_LARGEST_EXPONENT else x  # written so that NaN passes
    x = _LARGEST_EXPONENT if x > _LARGEST_EXPONENT else x
    shifted = x * (1 / _LN2) + _ROUNDER
    rest = x - (shifted - _ROUNDER) * _LN2
    return i64((f64(shifted).view(i64) + 1023) << 52).view(f64), rest * polynomial(rest, _EXPM1)


@inlined
def _expm1(x: Any) -> Any:
    scale, excess = _exp_parts(x)
    return scale * excess + (scale - 1)


@inlined
def _log(x: Any) -> Any:
    # log(x) = n ln(2) + 2 atanh(s), with x = 2**n * m, m within a factor sqrt(2) of 1, and s = (m - 1) / (m + 1).
    bits = f64(x).view(i64)
    biased = (bits + ((1023 << 52) - _SQRT_HALF_BITS)) >> 52 & 0x7FF
    m = i64(bits - ((biased - 1023) << 52)).view(f64)
    n = i64(biased | 1075 << 52).view(f64) - (2.0**52 + 1023)  # AVX2 cannot convert an int64
    s = (m - 1) / (m + 1)
    result = n * _LN2 + s * polynomial(s * s, _ATANH)
    return result if (x > 0) & (x < np.inf) else (-np.inf if x == 0 else np.nan)


@inlined
def _sine(x: Any, ahead: float) -> Any:
    """Of `x + ahead * pi`."""
    shifted = (x * (1 / math.pi) + ahead) + _ROUNDER
    turns = (shifted - _ROUNDER) - ahead
    rest = x - turns * _PI_HIGH - turns * _PI_LOW
    result = f64(rest * polynomial(rest * rest, _SINE)).view(i64) ^ f64(shifted).view(i64) << 63
    return i64(result).view(f64) if abs(x) < _LARGEST_ANGLE else np.nan


@inlined
def _angle(rise: Any, run: Any) -> Any:
    is_steep = abs(rise) > abs(run)
    low, high = abs(run) if is_steep else abs(rise), abs(rise) if is_steep else abs(run)
    is_wide = low > _TAN_EIGHTH * high  # and so is measured from the diagonal
    slope = (low - high if is_wide else low) / (low + high if is_wide else high)
    angle = slope * polynomial(slope * slope, _ARCTAN) + (math.pi / 4 if is_wide else 0.0)
    angle = math.pi / 2 - angle if is_steep else angle
    return f32(math.copysign(math.pi - angle if run < 0 else angle, rise))


@inlined
def expm1(x: Any) -> Any:
    return f32(math.copysign(f32(_expm1(f64(x))), x))


@inlined
def sinh(x: Any) -> Any:
    excess = _expm1(f64(abs(x)))
    return f32(math.copysign(f32(0.5 * (excess + excess / (excess + 1))), x))


@inlined
def cosh(x: Any) -> Any:
    grown = _expm1(f64(abs(x))) + 1
    return f32(0.5 * (grown + 1 / grown))


@inlined
def log1p(x: Any) -> Any:
    result = f32(_log(1 + f64(x)))
    return x if abs(x) < f32(2.0**-25) else result


@inlined
def log2(x: Any) -> Any:
    return f32(_log(f64(x)) * (1 / _LN2))


@inlined
def log10(x: Any) -> Any:
    return f32(_log(f64(x)) * _LOG10_E)


@inlined
def power(x: Any, y: Any) -> Any:
    scale, excess = _exp_parts(y * _log(f64(abs(x))))
    size, half = f32(scale + scale * excess), f32(0.5) * y
    signed = size if np.floor(half) == half else f32(math.copysign(size, x))
    return signed if np.floor(y) == y else (f32(np.nan) if x < 0 else size)


@inlined
def sin(x: Any) -> Any:
    return f32(_sine(f64(x), 0.0))


@inlined
def cos(x: Any) -> Any:
    return f32(_sine(f64(x), 0.5))


@inlined
def tan(x: Any) -> Any:
    return f32(_sine(f64(x), 0.0) / _sine(f64(x), 0.5))


@inlined
def arcsin(x: Any) -> Any:
    return _angle(f64(x), math.sqrt(1 - f64(x) * x))


@inlined
def arccos(x: Any) -> Any:
    return _angle(math.sqrt(1 - f64(x) * x), f64(x))


@inlined
def arctan(x: Any) -> Any:
    return _angle(f64(x), 1.0)


@inlined
def arctan2(x: Any, y: Any) -> Any:
    return _angle(f64(x), f64(y))


@inlined
def floor_divide(x: Any, y: Any) -> Any:
    """Exact: a quotient this small is either an integer, or too far from one to be rounded to it."""
    whole = f32(np.floor(f64(x) / y))
    return whole if (abs(whole) < f32(_LARGEST_QUOTIENT)) & (abs(y) < f32(np.inf)) else f32(np.nan)


@inlined
def remainder(x: Any, y: Any) -> Any:
    return f32(math.copysign(f32(x - f64(floor_divide(x, y)) * y), y))


def _by_ufunc(*functions: Function) -> dict[Function, Function]:
    return {getattr(np, function.__name__): function for function in functions}


DIVISIONS = _by_ufunc(floor_divide, remainder)
SERIES = _by_ufunc(expm1, sinh, cosh, log1p, log2, log10, power, sin, cos, tan, arcsin, arccos, arctan, arctan2)
