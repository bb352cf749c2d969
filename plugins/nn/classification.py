"""Losses over class labels. The classes may be split: ranks then exchange three numbers a token, and no logits."""

from typing import Any

import numpy as np

from shardwise.core import (
    FLOATS,
    HALVES,
    Factors,
    Meta,
    Tensor,
    arithmetic_dtype,
    composite,
    is_grad_enabled,
    op,
    ops,
    result_type,
)
from shardwise.kernels.ops import softmax
from shardwise.plugins.basic.reductions import rounded
from shardwise.plugins.halves import widens_on_cpu
from shardwise.plugins.nn.losses import Reduction

_LABELS = np.array([[-100, -100, -100], [3, 0, 1], [2, -100, 3]])
_WEIGHTS = np.array([0.5, 1.0, 2.0, 3.0])
_WEIGHTED = {"targets": _LABELS, "weight": _WEIGHTS}


@composite(
    constant="weight",
    samples=[
        *(((3, 3, 4), _LABELS), ((3, 3, 4), _LABELS, _WEIGHTS), ((4,), np.array(2))),
        _WEIGHTED | {"logits": (3, 3, 4), "reduction": "none", "label_smoothing": 0.2},
    ],
)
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
    if not 0 <= label_smoothing <= 1:
        raise ValueError("label_smoothing must be between 0 and 1")
    if label_smoothing:
        losses = _smoothed_losses(logits, targets, weight, ignore_index, float(label_smoothing))
    else:
        losses = _token_losses(logits, targets, weight, ignore_index)
    return rounded(_reduced(losses, targets, weight, ignore_index, reduction), _loss_dtype(logits, weight))


def _smoothed_losses(logits: Tensor, targets: Tensor, weight: Tensor | None, ignore_index: int, share: float) -> Tensor:
    _check(logits, targets, weight)
    labels, counted, _ = _labels(logits, targets, None, ignore_index)
    scores = ops.log_softmax(_widened(_without_ignored(logits, counted)))
    scores = scores if weight is None else scores * weight.detach().astype(scores.dtype)
    return ops.where(counted, _at(scores, labels) * (share - 1) - scores.mean(-1) * share, 0)


@composite(constant="weight", samples=[((3, 3, 4), _LABELS), _WEIGHTED | {"scores": (3, 3, 4), "reduction": "sum"}])
def nll_loss(
    scores: Tensor,
    targets: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy`, for `scores` that are log-probabilities already."""
    _check(scores, targets, weight)
    labels, counted, weights = _labels(scores, targets, weight, ignore_index)
    losses = ops.where(counted, -_at(scores, labels), 0) * weights
    return rounded(_reduced(losses, targets, weight, ignore_index, reduction), _loss_dtype(scores, weight))


def _loss_dtype(logits: Tensor, weight: Tensor | None) -> np.dtype[Any]:
    return logits.dtype if weight is None else result_type(logits.dtype, weight.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.astype(FLOATS[0]) if x.dtype in HALVES else x


def _reduced(losses: Tensor, targets: Tensor, weight: Tensor | None, ignore_index: int, reduction: Reduction) -> Tensor:
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.sum() / _label_total(targets, weight, ignore_index, losses.dtype)


@composite(constant="weight", samples=[(_LABELS, None, -100, np.float32), (_LABELS, _WEIGHTS, -100, np.float64)])
def _label_total(targets: Tensor, weight: Tensor | None, ignore_index: int, dtype: Any) -> Tensor:
    """A mean's denominator. It needs only the targets, so that a pipeline knows it before it has the logits."""
    counted = targets != ignore_index
    if weight is None:
        return counted.astype(dtype).sum()
    weights = weight.detach().astype(dtype).take(ops.where(counted, targets, 0), 0)
    return ops.where(counted, weights, 0).sum()


def _check(logits: Meta | Tensor, targets: Meta | Tensor, weight: Meta | Tensor | None) -> None:
    if targets.dtype.kind not in "iu":
        raise TypeError("targets must be integer labels; for probabilities, use kl_div on the log_softmax")
    classes = logits.shape[-1:]
    if not classes or logits.shape[:-1] != targets.shape or (weight is not None and weight.shape != classes):
        raise ValueError("with classes last, the shapes must be logits [..., classes], targets [...], weight [classes]")


def _labels(logits: Tensor, targets: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """The labels with 0 for those that are ignored, which ones count, and each one's weight."""
    labels = ops._checked_labels(targets, logits.shape[-1], ignore_index)
    counted = labels != ignore_index
    labels = ops.where(counted, labels, 0)
    weights = counted if weight is None else ops.where(counted, weight.detach().take(labels, 0), 0)
    return labels, counted, weights.astype(arithmetic_dtype(logits.dtype))


def _without_ignored(logits: Tensor, counted: Tensor) -> Tensor:
    """A padding token's logits may be anything, and a zero gradient times NaN is NaN."""
    return ops.where(counted[..., None], logits, 0)


def _at(scores: Tensor, labels: Tensor) -> Tensor:
    return ops.take_along_axis(scores, labels.reshape(*labels.shape, 1)).reshape(labels.shape)


@op(
    spmd=Factors("... c, ..., c -> ...", whole="c"),
    constant="targets weight",
    samples=[((3, 3, 4), _LABELS, _WEIGHTS, -100)],
)
def _token_losses(logits: Meta, targets: Meta, weight: Meta | None, ignore_index: int) -> Meta:
    _check(logits, targets, weight)
    return Meta(targets.shape, arithmetic_dtype(logits.dtype))


@op(spmd=Factors("..., ... c, ..., c -> ... c", whole="c"), samples=[((3, 3), (3, 3, 4), _LABELS, _WEIGHTS, -100)])
def _token_losses_grad(upstream: Meta, logits: Meta, targets: Meta, weight: Meta | None, ignore_index: int) -> Meta:
    return logits


widens_on_cpu(_token_losses, dtypes=FLOATS)(softmax.token_losses)
widens_on_cpu(_token_losses_grad, dtypes=FLOATS)(softmax.token_losses_grad)


@_token_losses.when_split
def _(logits: Tensor, targets: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    labels, counted, weights = _labels(logits, targets, weight, ignore_index)
    logits = _without_ignored(_widened(logits), counted)
    shifted = logits - logits.detach().max(-1, True)
    return ops.where(counted, shifted.exp().sum(-1).log() - _at(shifted, labels), 0) * weights


@_token_losses.grad
def _(grad: Tensor, logits: Tensor, targets: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    if not is_grad_enabled():
        return _token_losses_grad(grad, logits, targets, weight, ignore_index)
    labels, counted, weights = _labels(logits, targets, weight, ignore_index)
    logits = _widened(logits)
    excess = ops.softmax(_without_ignored(logits, counted)) - ops.one_hot(labels, logits.shape[-1], logits.dtype)
    return excess * (grad * weights)[..., None]


cross_entropy.autocast(widens="logits")
nll_loss.autocast(widens="scores")

OPS = [cross_entropy, nll_loss, _label_total, _token_losses, _token_losses_grad]
