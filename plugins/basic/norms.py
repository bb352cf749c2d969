"""Reductions that are formulas over the others: `logsumexp` and `norm`."""

import math
from typing import Literal

from shardwise.core import Tensor, composite, ops, widening
from shardwise.plugins.axes import Axis, some_axes
from shardwise.plugins.basic.reductions import _sum_of_squares, as_float, raised, rounded


@composite(samples=[((5, 3),), ((4, 5, 3), (0, 2)), ((5, 3), -1, True)])
@widening
def logsumexp(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without its overflow."""
    x = as_float(x)
    if not x.size:
        return x.sum(axis, keepdims).log()
    largest = x.detach().max(axis, keepdims=True)
    shift = ops.where(largest.isfinite(), largest, 0)
    total = (x - shift).exp().sum(axis, keepdims)
    return total.log() + shift.reshape(total.shape)


@composite(
    samples=[
        *(((5, 3),), ((5, 3), 1, 0), ((5, 3), 3, -1, True), ((5,), math.inf)),
        *(((5, 3), 1), ((2, 5, 3), -math.inf, (2, 1), True)),
    ]
)
def norm(x: Tensor, ord: float | Literal["fro"] | None = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """As `numpy.linalg.norm`, without the matrix norms that need singular values. Its gradient at zero is zero."""
    x, axes = as_float(x), some_axes(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2) or (ord == 2 and len(axes) == 1):
        return rounded(raised(_sum_of_squares(x, axes, keepdims), 0.5), x.dtype)
    return _other_norm(x, ord, axes, keepdims)


@widening
def _other_norm(x: Tensor, ord: float | Literal["fro"], axes: tuple[int, ...], keepdims: bool) -> Tensor:
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed = abs(x).sum(axes[0] if ord in (1, -1) else axes[1], keepdims=True)
        return summed.max(axes, keepdims) if float(ord) > 0 else summed.min(axes, keepdims)
    if len(axes) != 1 or ord == "fro":
        raise ValueError("ord may be any number along one axis; along two, 'fro', 1, -1, inf or -inf; or else None")
    if math.isinf(ord) and x.size:
        return abs(x).max(axes, keepdims) if ord > 0 else abs(x).min(axes, keepdims)
    if ord == 0 or ord == 1 or ord == math.inf:
        return (abs(x) if ord else (x != 0).astype(x.dtype)).sum(axes, keepdims)
    return raised(raised(abs(x), float(ord)).sum(axes, keepdims), 1 / float(ord))


logsumexp.autocast(widens="x")
norm.autocast(widens="x")

OPS = [logsumexp, norm]
