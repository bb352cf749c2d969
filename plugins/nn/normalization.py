"""Normalising the last dimension."""

from typing import NamedTuple

from shardwise.core import FLOATS, Factors, Meta, Tensor, arithmetic_dtype, composite, is_grad_enabled, op, widening
from shardwise.kernels.ops import norm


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


class Gradients(NamedTuple):
    x_grad: Meta
    weight_grad: Meta
    bias_grad: Meta


@op(
    spmd=Factors("... c, ... c, c -> ... c, c, c", summed="...", whole="c"),
    samples=[((2, 5, 4), (2, 5, 4), (4,), 1e-5)],
)
def _layer_norm_grad(upstream: Meta, x: Meta, weight: Meta | None, eps: float) -> Gradients:
    vector = Meta(x.shape[-1:], arithmetic_dtype(x.dtype))
    return Gradients(x, vector, vector)


layer_norm.kernel("cpu cuda", dtypes=FLOATS)(norm.layer_norm)
_layer_norm_grad.kernel("cpu cuda", dtypes=FLOATS)(norm.layer_norm_grad)


def _standardized(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Also returns the factor that it was scaled by."""
    centered = x - x.mean(-1, True)
    scale = (centered.square().mean(-1, True) + float(eps)).rsqrt()
    return centered * scale, scale


@layer_norm.when_split
def _(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    normed = _standardized(x.astype(arithmetic_dtype(x.dtype)), eps)[0]
    scaled = normed if weight is None else normed * weight
    return (scaled if bias is None else scaled + bias).astype(x.dtype)


@layer_norm.grad
def _(grad: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    if not is_grad_enabled():
        return _layer_norm_grad(grad, x, weight, eps)
    (normed, scale), inner = _standardized(x, eps), grad if weight is None else grad * weight
    return scale * (inner - inner.mean(-1, True) - normed * (inner * normed).mean(-1, True)), grad * normed, grad


# Private, so that a plugin may bring a fused `rms_norm`.
@composite(samples=[((2, 5, 4), (4,), 1e-6), ((5, 4), None, 0.1)])
@widening
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if not x.ndim or (weight is not None and weight.shape != x.shape[-1:]):
        raise ValueError("x must be [..., width], and weight [width]")
    scaled = x * (x.square().mean(-1, True) + float(eps)).rsqrt()
    return scaled if weight is None else scaled * weight


@composite(samples=[((5, 3),), ((5, 3), 1, 0)])
@widening
def normalize(x: Tensor, p: float = 2, axis: int = -1, eps: float = 1e-12) -> Tensor:
    """`x` over its `p`-norm along `axis`, or over `eps` if that is larger."""
    return x / x.norm(p, axis, True).clip(min=float(eps))


OPS = [layer_norm, normalize, _rms_norm, _layer_norm_grad]
