"""The losses of `functional`. A mean is over the global batch; `reduction` may also be "sum" or "none"."""

from typing import Literal

from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    *,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-likelihood of `targets` under `logits` [..., classes].

    Each token counts by its class's `weight`, a constant; tokens labelled `ignore_index` do not count.
    """
    return ops.cross_entropy(
        logits, targets, weight, ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias) * logit_scale, targets)`, for a `weight` of shape [n_in, classes].

    It holds one small block of the logits at a time, and skips the tokens that are labelled `ignore_index`. The tokens
    and the classes may be split, and `weight` may be of 16-bit floats. It has no second derivative.
    """
    return ops.linear_cross_entropy(
        x, weight, targets, bias=bias, logit_scale=logit_scale, ignore_index=ignore_index, reduction=reduction
    )


def nll_loss(
    scores: Tensor,
    targets: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy`, for `scores` that are log-probabilities already."""
    return ops.nll_loss(scores, targets, weight, ignore_index, reduction=reduction)


def mse_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """The squared difference of two tensors of one shape."""
    return ops.mse_loss(x, target, reduction=reduction)


def l1_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """The absolute difference of two tensors of one shape."""
    return ops.l1_loss(x, target, reduction=reduction)


def huber_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared difference up to `delta`, and growing at that slope beyond."""
    return ops.huber_loss(x, target, reduction=reduction, delta=delta)


def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """The negative log-likelihood of `target` under the probabilities `x`. The logarithm of 0 counts as -100."""
    return ops.binary_cross_entropy(x, target, weight, reduction=reduction)


def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(x)`, without its rounding. `pos_weight` scales the positive term."""
    return ops.binary_cross_entropy_with_logits(x, target, weight, reduction=reduction, pos_weight=pos_weight)


def kl_div(x: Tensor, target: Tensor, *, reduction: Reduction | Literal["batchmean"] = "mean") -> Tensor:
    """`target * (log(target) - x)`, for log-probabilities `x`. "batchmean" is the sum over the first length."""
    return ops.kl_div(x, target, reduction=reduction)
