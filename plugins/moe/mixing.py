"""Applying the gate's weights: to what a token's experts returned, or to their hidden rows."""

from typing import NamedTuple

from shardwise.core import FLOATS, Factors, Meta, Tensor, is_grad_enabled, op, ops
from shardwise.kernels.ops import routing


@op(spmd=Factors("... k c, ... k -> ... c", summed="k"), samples=[((5, 2, 3), (5, 2))])
def _weighted_sum(x: Meta, weights: Meta) -> Meta:
    return Meta(x.shape[:-2] + x.shape[-1:], x.dtype)


class Gradients(NamedTuple):
    x_grad: Meta
    weights_grad: Meta


@op(spmd=Factors("... c, ... k c, ... k -> ... k c, ... k", summed="c"), samples=[((5, 3), (5, 2, 3), (5, 2))])
def _weighted_sum_grad(upstream: Meta, x: Meta, weights: Meta) -> Gradients:
    return Gradients(x, weights)


_weighted_sum.kernel("cpu cuda", dtypes=FLOATS)(routing.weighted_sum)
_weighted_sum_grad.kernel("cpu cuda", dtypes=FLOATS)(routing.weighted_sum_grad)


@_weighted_sum.grad
def _(grad: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    if is_grad_enabled():
        return grad[..., None, :] * weights[..., None], (grad[..., None, :] * x).sum(-1)
    return _weighted_sum_grad(grad, x, weights)


@op(spmd=Factors("r h, r h, r _ -> r h"), samples=[((5, 3), (5, 3), (5, 1))])
def _weighted_swiglu(gate: Meta, up: Meta, weights: Meta) -> Meta:
    """`swiglu(gate, up) * weights`. Its gradient needs only its operands, so frozen experts keep nothing else."""
    if gate.ndim != 2 or up.shape != gate.shape or weights.shape != (gate.shape[0], 1):
        raise ValueError("gate and up must be [rows, hidden], and weights [rows, 1]")
    return gate


class SwigluGradients(NamedTuple):
    gate_grad: Meta
    up_grad: Meta
    weights_grad: Meta


@op(spmd=Factors("r h, r h, r h, r _ -> r h, r h, r _", summed="h"), samples=[((5, 3), (5, 3), (5, 3), (5, 1))])
def _weighted_swiglu_grad(upstream: Meta, gate: Meta, up: Meta, weights: Meta) -> SwigluGradients:
    return SwigluGradients(gate, up, weights)


_weighted_swiglu.kernel("cpu cuda", dtypes=FLOATS)(routing.weighted_swiglu)
_weighted_swiglu_grad.kernel("cpu cuda", dtypes=FLOATS)(routing.weighted_swiglu_grad)


@_weighted_swiglu.grad
def _(grad: Tensor, gate: Tensor, up: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not is_grad_enabled():
        return _weighted_swiglu_grad(grad, gate, up, weights)
    opening, unweighted = gate.sigmoid(), ops.swiglu(gate, grad)
    slope = opening * (1 + gate * (1 - opening))
    return grad * weights * up * slope, unweighted * weights, (unweighted * up).sum(-1, keepdims=True)


OPS = [_weighted_sum, _weighted_sum_grad, _weighted_swiglu, _weighted_swiglu_grad]
