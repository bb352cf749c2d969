"""Normalising the last dimension.

The weights may be 16-bit beside float32 rows. They have a gradient op of their own, which frozen ones never run.
"""

from typing import NamedTuple

from shardwise.core import (
    FLOATS,
    Factors,
    Meta,
    Tensor,
    arithmetic_dtype,
    composite,
    is_grad_enabled,
    op,
    result_type,
    widening,
)
from shardwise.kernels.ops import norm
from shardwise.plugins.halves import widens_on_cpu


@op(spmd=Factors("... c, c, c -> ... c", whole="c"), samples=[((2, 5, 4), (4,), (4,)), ((5, 4),), ((4,), None, (4,))])
def layer_norm(x: Meta, weight: Meta | None = None, bias: Meta | None = None, eps: float = 1e-5) -> Meta:
    """Each row with zero mean and unit variance, times `weight`, plus `bias`."""
    vectors = [vector for vector in (weight, bias) if vector]
    if not x.ndim or any(vector.shape != x.shape[-1:] for vector in vectors):
        raise ValueError("x must be [..., width], and weight and bias [width]")
    if any(arithmetic_dtype(vector.dtype) != arithmetic_dtype(x.dtype) for vector in vectors):
        raise TypeError("the operands must have one dtype; convert with astype()")
    if not eps >= 0:
        raise ValueError("eps must not be negative")
    return x


# Private, so that a plugin may bring its own `rms_norm`.
@composite(samples=[((2, 5, 4), (4,), 1e-6), ((5, 4), None, 0.1)])
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if x.dtype in FLOATS and (weight is None or arithmetic_dtype(weight.dtype) is x.dtype):
        return _fused_rms_norm(x, weight, float(eps))  # the promotion below would take longer than a token's norm
    dtype = result_type(x.dtype, 1.0) if weight is None else result_type(x.dtype, weight.dtype, 1.0)
    if weight is not None and arithmetic_dtype(weight.dtype) != arithmetic_dtype(dtype):
        weight = weight.astype(dtype)
    return _fused_rms_norm(x if x.dtype == dtype else x.astype(dtype), weight, float(eps))


@op(spmd=Factors("... c, c -> ... c", whole="c"), samples=[((2, 5, 4), (4,), 1e-6), ((5, 4), None, 0.1)])
def _fused_rms_norm(x: Meta, weight: Meta | None, eps: float) -> Meta:
    if not x.ndim or (weight is not None and weight.shape != x.shape[-1:]):
        raise ValueError("x must be [..., width], and weight [width]")
    return x


@op(
    spmd=Factors("... c, ... c, c -> ... c", whole="c"),
    samples=[((2, 5, 4), (2, 5, 4), (4,), 1e-5, True), ((5, 4), (5, 4), None, 0.1, False)],
)
def _norm_grad(upstream: Meta, x: Meta, weight: Meta | None, eps: float, centered: bool) -> Meta:
    return x


class Gradients(NamedTuple):
    weight_grad: Meta
    bias_grad: Meta


@op(
    spmd=Factors("... c, ... c -> c, c", summed="...", whole="c"),
    samples=[((2, 5, 4), (2, 5, 4), 1e-5, True), ((5, 4), (5, 4), 0.1, False)],
)
def _norm_vector_grads(upstream: Meta, x: Meta, eps: float, centered: bool) -> Gradients:
    vector = Meta(x.shape[-1:], arithmetic_dtype(x.dtype))
    return Gradients(vector, vector)


widens_on_cpu(layer_norm, dtypes=FLOATS)(norm.layer_norm)
widens_on_cpu(_fused_rms_norm, dtypes=FLOATS)(norm.rms_norm)
widens_on_cpu(_norm_grad, dtypes=FLOATS)(norm.norm_grad)
widens_on_cpu(_norm_vector_grads, dtypes=FLOATS)(norm.vector_grads)


def _standardized(x: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """Also returns the factor that it was scaled by."""
    x = x - x.mean(-1, True) if centered else x
    scale = (x.square().mean(-1, True) + float(eps)).rsqrt()
    return x * scale, scale


def _formula(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    normed = _standardized(x.astype(arithmetic_dtype(x.dtype)), eps, centered)[0]
    scaled = normed if weight is None else normed * weight
    return (scaled if bias is None else scaled + bias).astype(x.dtype)


def _x_grad(grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, centered: bool) -> Tensor:
    if not is_grad_enabled():
        return _norm_grad(grad, x, weight, eps, centered)
    (normed, scale), inner = _standardized(x, eps, centered), grad if weight is None else grad * weight
    across = inner - normed * (inner * normed).mean(-1, True)
    return scale * (across - inner.mean(-1, True) if centered else across)


def _vector_grads(grad: Tensor, x: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    if not is_grad_enabled():
        return _norm_vector_grads(grad, x, eps, centered)
    return grad * _standardized(x, eps, centered)[0], grad


layer_norm.when_split(lambda x, weight, bias, eps: _formula(x, weight, bias, eps, True))
layer_norm.grad(lambda grad, x, weight, eps: _x_grad(grad, x, weight, eps, True), of="x")
layer_norm.grad(lambda grad, x, eps: _vector_grads(grad, x, eps, True), of="weight bias")
_fused_rms_norm.when_split(lambda x, weight, eps: _formula(x, weight, None, eps, False))
_fused_rms_norm.grad(lambda grad, x, weight, eps: _x_grad(grad, x, weight, eps, False), of="x")
_fused_rms_norm.grad(lambda grad, x, eps: _vector_grads(grad, x, eps, False)[0], of="weight")


@composite(samples=[((5, 3),), ((5, 3), 1, 0)])
@widening
def normalize(x: Tensor, p: float = 2, axis: int = -1, eps: float = 1e-12) -> Tensor:
    """`x` over its `p`-norm along `axis`, or over `eps` if that is larger."""
    return x / x.norm(p, axis, True).clip(min=float(eps))


OPS = [layer_norm, normalize, _rms_norm, _fused_rms_norm, _norm_grad, _norm_vector_grads]
