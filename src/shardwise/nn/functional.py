"""The layers as functions, usually imported as `F`."""

from typing import Literal

from shardwise._creation import like
from shardwise._random import Generator, uniform
from shardwise.core._tensor import Tensor
from shardwise.core.errors import naming
from shardwise.core.registry import ops

__all__ = [
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
]


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return ops.relu(x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return ops.silu(x)


def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the standard normal distribution function of `x`, or the tanh approximation of that."""
    return ops.gelu(x, approximate)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return ops.softmax(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return ops.log_softmax(x, axis)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`, for a `weight` of shape [n_in, n_out]."""
    return ops.linear(x, weight, bias)


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """Row `id` of `weight` for each of `ids`."""
    return ops.embedding(ids, weight)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Zero mean and unit variance over the last dimension, times `weight`, plus `bias`."""
    return ops.layer_norm(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Unit root mean square over the last dimension, times `weight`."""
    with naming("rms_norm", x=x, weight=weight):
        if weight is not None and weight.shape != x.shape[-1:]:
            raise ValueError("x must be [..., width], and weight [width]")
        scaled = x / (ops.square(x).mean(-1, keepdims=True) + float(eps)).sqrt()
        return scaled if weight is None else scaled * weight


def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, generator: Generator | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the mean. The mask ignores the layout."""
    with naming("dropout", x=x, p=p):
        if not 0 <= p <= 1:
            raise ValueError("p must be between 0 and 1")
        if not training or p == 0:
            return +x
        kept = uniform(generator)(like(x)) >= float(p)
        return ops.where(kept, x, 0) * (1 / (1 - float(p)) if p < 1 else 0.0)


def scaled_dot_product_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    """`softmax(q @ k.T / sqrt(d)) @ v` on [batch, heads, seq, d]. If causal, query i sees keys 0 to i."""
    return ops.scaled_dot_product_attention(q, k, v, is_causal)


def cross_entropy(logits: Tensor, targets: Tensor, weight: Tensor | None = None, ignore_index: int = -100) -> Tensor:
    """The mean negative log-likelihood of `targets` under `logits` [..., classes], over the global batch.

    Each token counts by its class's `weight`, a constant; tokens labelled `ignore_index` do not count.
    """
    return ops.cross_entropy(logits, targets, weight, ignore_index)


def mse_loss(x: Tensor, target: Tensor) -> Tensor:
    """The mean squared difference of two tensors of one shape."""
    return ops.mse_loss(x, target)
