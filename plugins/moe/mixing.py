"""Adding up what a token's experts returned."""

from typing import NamedTuple

from shardwise.core import FLOATS, Factors, Meta, Tensor, is_grad_enabled, op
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


OPS = [_weighted_sum, _weighted_sum_grad]
