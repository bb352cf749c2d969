"""The experts' matrix products, over contiguous runs of routed rows: no padding, and no one-hot matrix.

In the rules, g is the replica, e the expert and r the row. All three are pinned, since the route has already put
each expert's rows beside its weights. The widths may still be split, which is tensor parallelism within experts.
"""

from typing import Any

from shardwise.core import Factors, Meta, Tensor, is_grad_enabled, op, ops
from shardwise.kernels.ops import products
from shardwise.kernels.runtime.devices import BOTH

_PINNED = "g e r"
_COUNTS: dict[str, Any] = {"constant": "counts", "on_host": "counts"}


@op(spmd=Factors("g e, r k, e k n, e n -> r n", pinned=_PINNED, summed="k", added="bias"), **_COUNTS)
def grouped_linear(counts: Meta, x: Meta, weight: Meta, bias: Meta | None) -> Meta:
    return Meta((x.shape[0], weight.shape[2]), x.dtype)


@op(spmd=Factors("g e, r k, r n -> e k n", pinned=_PINNED), **_COUNTS)
def grouped_outer_sum(counts: Meta, x: Meta, y: Meta) -> Meta:
    return Meta((counts.shape[1], x.shape[1], y.shape[1]), x.dtype)


@op(spmd=Factors("g e, r n -> e n", pinned=_PINNED), **_COUNTS)
def grouped_sum(counts: Meta, x: Meta) -> Meta:
    return Meta((counts.shape[1], x.shape[1]), x.dtype)


grouped_linear.kernel(BOTH, strided=True)(products.grouped_linear)
grouped_outer_sum.kernel(BOTH)(products.grouped_outer_sum)
grouped_sum.kernel(BOTH)(products.grouped_sum)
grouped_linear.cost(lambda counts, x, weight, bias, out: 2 * out.size * x.shape[-1])
grouped_outer_sum.cost(lambda counts, x, y, out: 2 * x.size * y.shape[-1])

# The weight's gradient comes first, so that an `x` that was made again dies before its own gradient is born.
grouped_linear.grad(lambda grad, counts, x: grouped_outer_sum(counts, x, grad), of="weight")
grouped_linear.grad(lambda grad, counts, weight: grouped_linear(counts, grad, weight.transpose(0, 2, 1), None), of="x")
grouped_outer_sum.grad(lambda grad, counts, y: grouped_linear(counts, y, grad.mT, None), of="x")
grouped_outer_sum.grad(lambda grad, counts, x: grouped_linear(counts, x, grad, None), of="y")


@grouped_linear.grad(of="bias")
def _(grad: Tensor, counts: Tensor) -> Tensor:
    if is_grad_enabled():
        return grouped_outer_sum(counts, ops.full_like(grad.detach()[:, :1], 1), grad)[:, 0]
    return grouped_sum(counts, grad)
