"""Losses that compare two tensors element by element. A mean is over the global count, never of the ranks' means."""

from typing import Any, Literal

import numpy as np

from shardwise.core import FLOATS, HALVES, Tensor, composite, is_float, ops, result_type, widening
from shardwise.kernels.math import scalar
from shardwise.plugins.basic.fusing import fused
from shardwise.plugins.basic.reductions import _sum_of_squares, rounded

Reduction = Literal["mean", "sum", "none"]

_PAIR = {"x": (5, 3), "target": (5, 3)}
_PROBABILITIES = np.linspace(0.1, 0.9, 15).reshape(5, 3)


def _require_same_shape(x: Tensor, target: Tensor) -> None:
    if x.shape != target.shape:
        raise ValueError("the shapes must be equal, since broadcasting them is nearly always a mistake; reshape one")


def _gap(x: Tensor, target: Tensor) -> tuple[Tensor, np.dtype[Any]]:
    """The unrounded difference, and the loss's dtype. The subtraction widens `target` as it reads it."""
    _require_same_shape(x, target)
    dtype = result_type(x.dtype, target.dtype)
    return (x.astype(FLOATS[0]) if dtype in HALVES else x) - target, dtype


def _reduced(losses: Tensor, reduction: Reduction) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@composite(samples=[_PAIR, _PAIR | {"reduction": "none"}])
def mse_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """The squared difference."""
    gap, dtype = _gap(x, target)
    if reduction == "none" or not is_float(dtype):
        return rounded(_reduced(gap.square(), reduction), dtype)
    total = _sum_of_squares(gap)
    return rounded(total if reduction == "sum" else total / gap.size, dtype)


@composite(samples=[_PAIR | {"reduction": "sum"}])
def l1_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """The absolute difference."""
    gap, dtype = _gap(x, target)
    return rounded(_reduced(abs(gap), reduction), dtype)


@composite(samples=[_PAIR, _PAIR | {"delta": 0.5}])
def huber_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared difference up to `delta`, and growing at that slope beyond."""
    gap, dtype = _gap(x, target)
    if not delta > 0:
        raise ValueError("delta must be positive")
    return rounded(_reduced(_huber(gap, float(delta)), reduction), dtype)


_huber = fused(scalar.huber, constant="delta", positive="delta")
_huber.grad(lambda grad, gap, delta: grad * gap.clip(-delta, delta), of="gap")


@composite(samples=[(_PROBABILITIES, (5, 3)), (_PROBABILITIES, _PROBABILITIES > 0.4, (3,))])
@widening
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """The negative log-likelihood of `target` under the probabilities `x`. The logarithm of 0 counts as -100."""
    _require_same_shape(x, target)
    target = target.astype(x.dtype)
    losses = -(target * _bounded_log(x) + (1 - target) * _bounded_log(1 - x))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _bounded_log(x: Tensor) -> Tensor:
    vanishes = x == 0
    return ops.where(vanishes, -100, ops.where(vanishes, 1, x).log())


@composite(samples=[_PAIR, _PAIR | {"weight": (5, 1), "pos_weight": (3,)}])
@widening
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(x)`, without its rounding. `pos_weight` scales the positive term."""
    _require_same_shape(x, target)
    target = target.astype(x.dtype)
    positive = target * ops.softplus(-x)
    losses = (positive if pos_weight is None else positive * pos_weight) + (1 - target) * ops.softplus(x)
    return _reduced(losses if weight is None else losses * weight, reduction)


@composite(samples=[((5, 3), _PROBABILITIES), {"x": (5, 3), "target": _PROBABILITIES, "reduction": "batchmean"}])
@widening
def kl_div(x: Tensor, target: Tensor, *, reduction: Reduction | Literal["batchmean"] = "mean") -> Tensor:
    """`target * (log(target) - x)`, for log-probabilities `x`. "batchmean" is the sum over the first length."""
    _require_same_shape(x, target)
    losses = target * ops.where(target == 0, 0, _bounded_log(target) - x)
    return losses.sum() / len(losses) if reduction == "batchmean" else _reduced(losses, reduction)


for _loss in (mse_loss, l1_loss, huber_loss, binary_cross_entropy, binary_cross_entropy_with_logits, kl_div):
    _loss.autocast(widens=_loss.schema.tensors)

OPS = [mse_loss, l1_loss, huber_loss, binary_cross_entropy, binary_cross_entropy_with_logits, kl_div, _huber]
