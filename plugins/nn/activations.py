"""Activation functions."""

import math
from typing import Literal

import numpy as np

from shardwise.core import (
    FLOATS,
    Factors,
    Meta,
    Tensor,
    arithmetic_dtype,
    composite,
    is_float,
    is_grad_enabled,
    op,
    ops,
    result_type,
)
from shardwise.kernels import Array, elementwise
from shardwise.kernels.math import scalar, slopes
from shardwise.plugins.basic.fusing import fused, fused_gradient
from shardwise.plugins.basic.pointwise import unary
from shardwise.plugins.halves import widens_on_cpu

Approximation = Literal["none", "tanh"]

_EACH, _EACH_PAIR = Factors("... -> ..."), Factors("..., ... -> ...")


@op(spmd=_EACH, samples=[((5, 3),)])
def relu(x: Meta) -> Meta:
    """`max(x, 0)`."""
    return x


@op(spmd=_EACH_PAIR, constant="y", samples=[((5, 3), (5, 3))])
def _where_positive(x: Meta, y: Meta) -> Meta:
    """`x` where `y` is positive, and 0 elsewhere."""
    return x


widens_on_cpu(relu)(elementwise(scalar.relu))
widens_on_cpu(_where_positive, dtypes=FLOATS, strided=True)(elementwise(scalar.where_positive))
relu.grad(lambda grad, out: _where_positive(grad, out))
_where_positive.grad(lambda grad, y: _where_positive(grad, y))


@op(spmd=_EACH, samples=[((5, 3),), ((5, 3), "tanh")])
def gelu(x: Meta, approximate: Approximation = "none") -> Meta:
    """`x` times the standard normal distribution function of `x`, or the tanh approximation of that."""
    return x


@op(spmd=_EACH_PAIR, samples=[((5, 3), (5, 3), "none"), ((5, 3), (5, 3), "tanh")])
def _gelu_grad(upstream: Meta, x: Meta, approximate: Approximation) -> Meta:
    return x


_GELU = {"none": elementwise(scalar.gelu), "tanh": elementwise(scalar.gelu_tanh)}
_GELU_GRAD = {"none": elementwise(scalar.gelu_grad), "tanh": elementwise(scalar.gelu_tanh_grad)}


@widens_on_cpu(gelu, dtypes=FLOATS)
def _(x: Array, approximate: Approximation, out: Array) -> None:
    _GELU[approximate](x, out)


@widens_on_cpu(_gelu_grad, dtypes=FLOATS)
def _(upstream: Array, x: Array, approximate: Approximation, out: Array) -> None:
    _GELU_GRAD[approximate](upstream, x, out)


@gelu.grad
def _(grad: Tensor, x: Tensor, approximate: Approximation) -> Tensor:
    if not is_grad_enabled():
        return _gelu_grad(grad, x, approximate)
    if approximate == "none":
        return grad * ((1 + ops.erf(x / math.sqrt(2))) / 2 + x * (x * x / -2).exp() / math.sqrt(2 * math.pi))
    gate = (x * (scalar.GELU_SLOPE + scalar.GELU_CUBIC * x * x)).sigmoid()
    return grad * (gate + x * gate * (1 - gate) * (scalar.GELU_SLOPE + 3 * scalar.GELU_CUBIC * x * x))


@composite(samples=[((5, 3),), ((5, 3), 0.2)])
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _leaky_relu(x, float(negative_slope))


@composite(samples=[((5, 3),), ((5, 3), 0.2)])
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _elu(x, float(alpha))


silu = unary(np.sqrt, scalar.silu, name="silu")
_leaky_relu, _elu = fused(scalar.leaky_relu, constant="slope"), fused(scalar.elu, constant="alpha")
_GRADIENTS = {
    silu: fused_gradient(slopes.silu_grad, lambda grad, x: grad * x.sigmoid() * (1 + x * (-x).sigmoid())),
    _leaky_relu: fused_gradient(slopes.leaky_relu_grad, lambda grad, x, slope: ops.where(x > 0, grad, grad * slope)),
    _elu: fused_gradient(
        slopes.elu_grad, lambda grad, x, alpha: ops.where(x > 0, grad, grad * alpha * x.clip(max=0).exp())
    ),
}
for _each, _gradient in _GRADIENTS.items():
    _each.grad(_gradient, of="x")


@composite(samples=[((5, 3),)])
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without its overflow."""
    return ops.logaddexp(x, 0)


@op(spmd=_EACH_PAIR, samples=[((5, 3), (5, 3))])
def swiglu(gate: Meta, up: Meta) -> Meta:
    """`silu(gate) * up`. Backward keeps only the two operands."""
    if gate.shape != up.shape:
        raise ValueError("gate and up must have one shape")
    if not is_float(gate.dtype) or arithmetic_dtype(gate.dtype) != arithmetic_dtype(up.dtype):
        raise TypeError("gate and up must have one float dtype; convert with astype()")
    return Meta(gate.shape, result_type(gate.dtype, up.dtype))


@op(spmd=Factors("..., ..., ... -> ..."), samples=[((5, 3), (5, 3), (5, 3))])
def _swiglu_gate_grad(upstream: Meta, gate: Meta, up: Meta) -> Meta:
    return upstream


widens_on_cpu(swiglu, dtypes=FLOATS, strided=True)(elementwise(scalar.swiglu))
widens_on_cpu(_swiglu_gate_grad, dtypes=FLOATS, strided=True)(elementwise(scalar.swiglu_gate_grad))
swiglu.grad(lambda grad, gate: swiglu(gate, grad), of="up")


@swiglu.grad(of="gate")
def _(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    if not is_grad_enabled():
        return _swiglu_gate_grad(grad, gate, up)
    opening = gate.sigmoid()
    return grad * up * opening * (1 + gate * (1 - opening))


OPS = [relu, leaky_relu, elu, softplus, gelu, silu, swiglu, _where_positive, _gelu_grad, _swiglu_gate_grad]
OPS += [_leaky_relu, _elu, *(gradient.op for gradient in _GRADIENTS.values())]
