"""exp, log, tanh, erf and their relatives, in forms that vectorise.

A call to libm stops LLVM from vectorising a loop, so float32 uses branch-free polynomials: least-squares fits of the
relative error at Chebyshev nodes, or Taylor series, whose bounds the tests hold. Float64 keeps libm.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.kernels.math import libm
from shardwise.kernels.runtime.jit import Function, inlined, overloaded

f32, i32 = np.float32, np.int32

_LOG2_E = 1 / math.log(2)  # numba.cuda would work out a constant like this at run time, in float64
_SQRT_2 = math.sqrt(2)
_LN2_HIGH = 0.693359375  # has so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = f32(1.5 * 2**23)  # adding it rounds to an integer, which is left in the low bits
_ROUNDER_BITS = int(_ROUNDER.view(i32))
_SQRT_HALF_BITS = int(f32(math.sqrt(0.5)).view(i32))

_EXP = tuple(map(f32, (0.499999994, 0.166665738, 0.0416669539, 0.00836372464, 0.00138939304)))
_LOG = tuple(map(f32, (0.66666685, 0.399887863, 0.295798257)))
_TANH = tuple(map(f32, (-0.333333316, 0.13333069, -0.0539010068, 0.021259628, -0.00651973701)))
_ATANH = tuple(f32(1 / n) for n in range(3, 15, 2))
_ERF = tuple(f32((-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1)) for n in range(11))
_TAIL = tuple(
    map(
        f32,
        (0.119631103, 0.120732508, 0.100005217, 0.128404247, -0.0536644481, 0.206631873, -0.157533587, 0.0357930717),
    )
)


def with_float32_form(special: Function) -> Callable[[Function], Function]:
    """Make a function callable from kernels, with `special` standing in when its argument is of float32."""

    def register(general: Function) -> Function:
        def choose(x):  # type: ignore[no-untyped-def]  # numba wants the implementations' signature, without types
            chosen = inlined_special if str(getattr(x, "dtype", x)) == "float32" else inlined_general
            return lambda x: chosen(x)

        def function(x: Any) -> Any:
            return special(x) if isinstance(x, f32) else general(x)

        inlined_special, inlined_general = inlined(special), inlined(general)
        function.__name__, function.__qualname__ = general.__name__, general.__qualname__
        function.__module__, function.__doc__ = general.__module__, general.__doc__
        return overloaded(function, choose)

    return register


@inlined
def polynomial(x: Any, coefficients: tuple[Any, ...]) -> Any:
    total = coefficients[-1]
    for power in range(len(coefficients) - 2, -1, -1):
        total = total * x + coefficients[power]
    return total


@inlined
def _power_of_two(exponent: Any) -> Any:
    return i32((exponent + 127) << 23).view(f32)


@inlined
def _exp_parts(x: Any) -> tuple[Any, Any]:
    """(m, n) such that exp(x) = m * 2**n, with m within a factor sqrt(2) of 1."""
    shifted = x * f32(_LOG2_E) + _ROUNDER
    n = shifted - _ROUNDER
    r = x - n * f32(_LN2_HIGH) - n * f32(_LN2_LOW)
    square = r * r
    # Paired up rather than by Horner's rule, for a shorter chain of dependent operations.
    series = (_EXP[0] + _EXP[1] * r) + square * ((_EXP[2] + _EXP[3] * r) + square * _EXP[4])
    return square * series + r + f32(1), i32(f32(shifted).view(i32) - _ROUNDER_BITS)


@inlined
def _clamped(x: Any, low: float, high: float) -> Any:
    above = f32(low) if x < f32(low) else x  # written so that NaN passes
    return f32(high) if above > f32(high) else above


def _exp32(x: Any) -> Any:
    m, n = _exp_parts(_clamped(x, -105.0, 89.0))
    half = i32(n >> 1)  # 2**n itself may not be a normal float; its halves are
    return m * _power_of_two(half) * _power_of_two(n - half)


def _flushed_exp32(x: Any) -> Any:
    m, n = _exp_parts(_clamped(x, -88.0, 88.5))
    return m * _power_of_two(n)  # whose bits are those of 0 at n = -127, and of infinity at 128


def _log32(x: Any) -> Any:
    # log(x) = n ln(2) + 2 atanh(s), with x = 2**n * m, m within a factor sqrt(2) of 1, and s = (m - 1) / (m + 1).
    subnormal = x < f32(2.0**-126)
    bits = f32(x * f32(2.0**23) if subnormal else x).view(i32)
    exponent = i32(i32(bits - _SQRT_HALF_BITS) >> 23)
    m = i32(bits - (exponent << 23)).view(f32)
    n = f32(exponent) - (f32(23) if subnormal else f32(0))
    s = (m - f32(1)) / (m + f32(1))
    result = n * f32(_LN2_HIGH) + (s + s + (s * s * s * polynomial(s * s, _LOG) + n * f32(_LN2_LOW)))
    edge = f32(-np.inf) if x == f32(0) else (x if x > f32(0) else f32(np.nan))
    return result if (x > f32(0)) & (x < f32(np.inf)) else edge


def _tanh32(x: Any) -> Any:
    small = x + x * (x * x * polynomial(x * x, _TANH))
    large = f32(1) - f32(2) / (flushed_exp(f32(2) * abs(x)) + f32(1))
    return f32(math.copysign(small if abs(x) < f32(0.5625) else large, x))


def _normal_cdf32(x: Any) -> Any:
    t = f32(1) / (f32(1) + f32(0.3) * abs(x))
    tail = flushed_exp(f32(-0.5) * x * x) * t * polynomial(t, _TAIL)
    return f32(1) - tail if x > f32(0) else tail


def _erf32(x: Any) -> Any:
    small = x * polynomial(x * x, _ERF)
    large = f32(1) - f32(2) * normal_cdf(f32(-_SQRT_2) * abs(x))
    return f32(math.copysign(small if abs(x) < f32(1) else large, x))


def _log1p_of_fraction32(x: Any) -> Any:
    s = x / (f32(2) + x)  # the result is 2 atanh(s), and 2s is x - sx
    return x - s * (x - f32(2) * s * s * polynomial(s * s, _ATANH))


@with_float32_form(_exp32)
def exp(x: Any) -> Any:
    return libm.exp(x)


@with_float32_form(_flushed_exp32)
def flushed_exp(x: Any) -> Any:
    """A faster exp for use inside formulas: in float32 it is 0 below 1e-38, and infinite above 2e38."""
    return libm.exp(x)


@with_float32_form(_log32)
def log(x: Any) -> Any:
    return libm.log(x)


@with_float32_form(_tanh32)
def tanh(x: Any) -> Any:
    return math.tanh(x)


@with_float32_form(_normal_cdf32)
def normal_cdf(x: Any) -> Any:
    return 0.5 * math.erfc(-x * math.sqrt(0.5))


@with_float32_form(_erf32)
def erf(x: Any) -> Any:
    return math.erf(x)


@with_float32_form(_log1p_of_fraction32)
def log1p_of_fraction(x: Any) -> Any:
    """`log(1 + x)`, for `x` from 0 to 1."""
    return libm.log1p(x)
