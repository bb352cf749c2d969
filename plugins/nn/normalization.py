"""Normalising the last dimension."""

from typing import NamedTuple

from shardwise.core import FLOATS, Factors, Meta, op
from shardwise.kernels.cpu import norm


@op(spmd=Factors("... c, c, c -> ... c", whole="c"), samples=[((2, 5, 4), (4,), (4,)), ((5, 4),), ((4,), None, (4,))])
def layer_norm(x: Meta, weight: Meta | None = None, bias: Meta | None = None, eps: float = 1e-5) -> Meta:
    """Each row with zero mean and unit variance, times `weight`, plus `bias`."""
    vectors = [vector for vector in (weight, bias) if vector]
    if not x.ndim or any(vector.shape != x.shape[-1:] for vector in vectors):
        raise ValueError("x must be [..., width], and weight and bias [width]")
    if any(vector.dtype != x.dtype for vector in vectors):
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
    vector = Meta(x.shape[-1:], x.dtype)
    return Gradients(x, vector, vector)


layer_norm.kernel("cpu", dtypes=FLOATS)(norm.layer_norm)
layer_norm.grad(lambda grad, x, weight, eps: _layer_norm_grad(grad, x, weight, eps))
_layer_norm_grad.kernel("cpu", dtypes=FLOATS)(norm.layer_norm_grad)

OPS = [layer_norm, _layer_norm_grad]
