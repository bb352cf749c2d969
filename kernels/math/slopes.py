"""Gradients of elementwise ops, each in one pass. The parameters are named as a gradient function's.

Those of mere arithmetic apply to tensors too, so their constants are exact in any float, and widen none.
"""

from typing import Any

import numpy as np

from shardwise.kernels.math.scalar import sigmoid
from shardwise.kernels.math.transcendental import exp
from shardwise.kernels.runtime.jit import inlined

_HALF, _ONE, _TWO = np.float32(0.5), np.float32(1), np.float32(2)


@inlined
def scaling_grad(grad: Any, factor: Any) -> Any:
    return grad * factor


@inlined
def divisor_grad(grad: Any, y: Any, out: Any) -> Any:
    return -(grad * out) / y


@inlined
def square_grad(grad: Any, x: Any) -> Any:
    return grad * (_TWO * x)


@inlined
def sqrt_grad(grad: Any, out: Any) -> Any:
    return grad / (_TWO * out)


@inlined
def rsqrt_grad(grad: Any, out: Any) -> Any:
    return grad * (-_HALF * out * out * out)


@inlined
def tanh_grad(grad: Any, out: Any) -> Any:
    return grad * (_ONE - out * out)


@inlined
def sigmoid_grad(grad: Any, out: Any) -> Any:
    return grad * (out * (_ONE - out))


@inlined
def power_grad(grad: Any, x: Any, y: Any) -> Any:
    return grad * (y * x ** (y if y == 0 else y - _ONE))


@inlined
def logaddexp_grad(grad: Any, x: Any, y: Any) -> Any:
    return grad * sigmoid(x - y)


@inlined
def silu_grad(grad: Any, x: Any) -> Any:
    opening = sigmoid(x)
    return grad * opening * (_ONE + x * (_ONE - opening))


@inlined
def leaky_relu_grad(grad: Any, x: Any, slope: Any) -> Any:
    return grad if x > 0 else grad * slope


@inlined
def elu_grad(grad: Any, x: Any, alpha: Any) -> Any:
    below = grad * alpha * exp(x)
    return grad if x > 0 else below


@inlined
def log_softmax_grad(grad: Any, out: Any, total: Any) -> Any:
    return grad - exp(out) * total
