"""The math of each elementwise op, on single numbers, for any device's loop to call.

Constants are cast with `type(x)(...)`, since a bare literal would turn float32 arithmetic into float64.
"""

import math
from typing import Any

from shardwise.kernels.math import libm
from shardwise.kernels.math.transcendental import exp, flushed_exp, log1p_of_fraction, normal_cdf, tanh
from shardwise.kernels.runtime.jit import inlined

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_SLOPE
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


@inlined
def add(x: Any, y: Any) -> Any:
    return x + y


@inlined
def subtract(x: Any, y: Any) -> Any:
    return x - y


@inlined
def multiply(x: Any, y: Any) -> Any:
    return x * y


@inlined
def divide(x: Any, y: Any) -> Any:
    return x / y


@inlined
def power(x: Any, y: Any) -> Any:
    return x * x if y == 2 else x**y


@inlined
def maximum(x: Any, y: Any) -> Any:
    return x if (x > y) | (x != x) else y


@inlined
def minimum(x: Any, y: Any) -> Any:
    return x if (x < y) | (x != x) else y


@inlined
def equal(x: Any, y: Any) -> Any:
    return x == y


@inlined
def not_equal(x: Any, y: Any) -> Any:
    return x != y


@inlined
def less(x: Any, y: Any) -> Any:
    return x < y


@inlined
def less_equal(x: Any, y: Any) -> Any:
    return x <= y


@inlined
def greater(x: Any, y: Any) -> Any:
    return x > y


@inlined
def greater_equal(x: Any, y: Any) -> Any:
    return x >= y


@inlined
def negative(x: Any) -> Any:
    return -x


@inlined
def absolute(x: Any) -> Any:
    return abs(x)


@inlined
def sign(x: Any) -> Any:
    return type(x)(1) if x > 0 else (type(x)(-1) if x < 0 else x)


@inlined
def square(x: Any) -> Any:
    return x * x


@inlined
def sqrt(x: Any) -> Any:
    return libm.sqrt(x)


@inlined
def rsqrt(x: Any) -> Any:
    return type(x)(1) / libm.sqrt(x)


@inlined
def logaddexp(x: Any, y: Any) -> Any:
    gap = type(x)(0) if x == y else abs(x - y)  # the difference of two infinities is NaN
    return (x if x > y else y) + log1p_of_fraction(exp(-gap))


@inlined
def sigmoid(x: Any) -> Any:
    return type(x)(1) / (type(x)(1) + flushed_exp(-x))


@inlined
def relu(x: Any) -> Any:
    return type(x)(0) if x <= 0 else x


@inlined
def leaky_relu(x: Any, slope: Any) -> Any:
    return x if x > 0 else x * slope


@inlined
def elu(x: Any, alpha: Any) -> Any:
    t = tanh(type(x)(0.5) * x)  # from which expm1 follows with no cancellation, where x is negative
    below = alpha * ((t + t) / (type(x)(1) - t))
    return x if x > 0 else below


@inlined
def silu(x: Any) -> Any:
    return x * sigmoid(x)


@inlined
def where_positive(x: Any, y: Any) -> Any:
    return x if y > 0 else type(x)(0)


@inlined
def gelu(x: Any) -> Any:
    return x * normal_cdf(x)


@inlined
def gelu_grad(grad: Any, x: Any) -> Any:
    density = flushed_exp(type(x)(-0.5) * x * x) * type(x)(_PEAK_DENSITY)
    return grad * (normal_cdf(x) + x * density)


@inlined
def _gelu_tanh_gate(x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which costs one exp and loses no digits in the negative tail.
    return sigmoid(x * (type(x)(GELU_SLOPE) + type(x)(GELU_CUBIC) * x * x))


@inlined
def gelu_tanh(x: Any) -> Any:
    return x * _gelu_tanh_gate(x)


@inlined
def gelu_tanh_grad(grad: Any, x: Any) -> Any:
    gate = _gelu_tanh_gate(x)
    slope = type(x)(GELU_SLOPE) + type(x)(3 * GELU_CUBIC) * x * x
    return grad * (gate + x * gate * (type(x)(1) - gate) * slope)


@inlined
def swiglu(gate: Any, up: Any) -> Any:
    return gate * sigmoid(gate) * up


@inlined
def swiglu_gate_grad(upstream: Any, gate: Any, up: Any) -> Any:
    opening = sigmoid(gate)
    return upstream * up * opening * (type(gate)(1) + gate * (type(gate)(1) - opening))


@inlined
def huber(gap: Any, delta: Any) -> Any:
    near = abs(gap) if abs(gap) < delta else delta
    return near * (abs(gap) - type(gap)(0.5) * near)


@inlined
def made_finite(x: Any, nan: Any, largest: Any) -> Any:
    bounded = (largest if x > 0 else -largest) if abs(x) == type(x)(math.inf) else x
    return nan if x != x else bounded


@inlined
def select(condition: Any, x: Any, y: Any) -> Any:
    return x if condition else y


@inlined
def scale_then_shift(x: Any, factor: Any, bias: Any) -> Any:
    return x * factor + bias


@inlined
def shift_then_scale(x: Any, factor: Any, bias: Any) -> Any:
    return (x + bias) * factor


@inlined
def beats(line: Any, i: int, j: int, largest: bool) -> bool:
    """Whether entry `i` is better than entry `j`. NaN beats every number, and ties go to the lower index."""
    a, b = line[i], line[j]
    if a == b or (a != a and b != b):
        return i < j
    return a != a or (a > b if largest else a < b)
