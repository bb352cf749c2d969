"""Activation functions."""

import math
from typing import Literal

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
    widening,
)
from shardwise.kernels import Array, elementwise
from shardwise.kernels.math import scalar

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


relu.kernel("cpu cuda")(elementwise(scalar.relu))
_where_positive.kernel("cpu cuda", dtypes=FLOATS)(elementwise(scalar.where_positive))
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


@gelu.kernel("cpu cuda", dtypes=FLOATS)
def _(x: Array, approximate: Approximation, out: Array) -> None:
    _GELU[approximate](x, out)


@_gelu_grad.kernel("cpu cuda", dtypes=FLOATS)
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
    return ops.where(x > 0, x, x * float(negative_slope))


@composite(samples=[((5, 3),), ((5, 3), 0.2)])
@widening
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return ops.where(x > 0, x, ops.expm1(x.clip(max=0)) * float(alpha))


@composite(samples=[((5, 3),)])
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without its overflow."""
    return ops.logaddexp(x, 0)


@composite(samples=[((5, 3),)])
@widening
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return x * ops.sigmoid(x)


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


swiglu.kernel("cpu cuda", dtypes=FLOATS)(elementwise(scalar.swiglu))
_swiglu_gate_grad.kernel("cpu cuda", dtypes=FLOATS)(elementwise(scalar.swiglu_gate_grad))
swiglu.grad(lambda grad, gate: swiglu(gate, grad), of="up")


@swiglu.grad(of="gate")
def _(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    if not is_grad_enabled():
        return _swiglu_gate_grad(grad, gate, up)
    opening = gate.sigmoid()
    return grad * up * opening * (1 + gate * (1 - opening))


OPS = [relu, leaky_relu, elu, softplus, gelu, silu, swiglu, _where_positive, _gelu_grad, _swiglu_gate_grad]
