"""Losses. Each is a global sum over a global weight, never a mean of the ranks' means."""

from typing import NamedTuple

import numpy as np

from shardwise.core import FLOATS, Factors, Meta, Tensor, composite, op
from shardwise.kernels.cpu import softmax

_LABELS = np.array([[-100, -100, -100], [3, 0, 1], [2, -100, 3]])
_WEIGHTS = np.array([0.5, 1.0, 2.0, 3.0])


@composite(constant="weight", samples=[((3, 3, 4), _LABELS), ((3, 3, 4), _LABELS, _WEIGHTS), ((4,), np.array(2))])
def cross_entropy(logits: Tensor, targets: Tensor, weight: Tensor | None = None, ignore_index: int = -100) -> Tensor:
    """The mean negative log-likelihood of `targets` under `logits` [..., classes].

    Each token counts by its class's `weight`, a constant; tokens labelled `ignore_index` do not count.
    """
    losses, weights = _token_losses(logits, targets, weight, ignore_index)
    return losses.sum() / weights.sum()


class TokenLosses(NamedTuple):
    losses: Meta
    weights: Meta


@op(
    spmd=Factors("... c, ..., c -> ..., ...", whole="c"),
    constant="targets weight",
    samples=[((3, 3, 4), _LABELS, _WEIGHTS, -100)],
)
def _token_losses(logits: Meta, targets: Meta, weight: Meta | None, ignore_index: int) -> TokenLosses:
    if targets.dtype.kind not in "iu":
        raise TypeError("targets must be integer labels; convert with astype()")
    if not logits.ndim or logits.shape[:-1] != targets.shape or (weight and weight.shape != logits.shape[-1:]):
        raise ValueError("with classes last, the shapes must be logits [..., classes], targets [...], weight [classes]")
    each = Meta(targets.shape, logits.dtype)
    return TokenLosses(each, each)


@op(spmd=Factors("..., ... c, ..., c -> ... c", whole="c"), samples=[((3, 3), (3, 3, 4), _LABELS, _WEIGHTS, -100)])
def _token_losses_grad(upstream: Meta, logits: Meta, targets: Meta, weight: Meta | None, ignore_index: int) -> Meta:
    return logits


_token_losses.kernel("cpu", dtypes=FLOATS)(softmax.token_losses)
_token_losses_grad.kernel("cpu", dtypes=FLOATS)(softmax.token_losses_grad)


@_token_losses.grad
def _(grad_losses: Tensor, logits: Tensor, targets: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    return _token_losses_grad(grad_losses, logits, targets, weight, ignore_index)


@composite(samples=[((5, 3), (5, 3))])
def mse_loss(x: Tensor, target: Tensor) -> Tensor:
    """The mean squared difference."""
    if x.shape != target.shape:
        raise ValueError("the shapes must be equal, since broadcasting them is nearly always a mistake; reshape one")
    return (x - target).square().mean()


OPS = [cross_entropy, mse_loss, _token_losses, _token_losses_grad]
