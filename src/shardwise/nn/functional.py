"""The layers as functions, usually imported as `F`."""

import functools
from typing import TYPE_CHECKING, Literal

from numpy.typing import DTypeLike

from shardwise._functions.elementwise import sigmoid, tanh
from shardwise._functions.indexing import one_hot
from shardwise._functions.random import Generator, next_key
from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._methods import add_hints
from shardwise.core.tensor._tensor import Tensor, as_tensor
from shardwise.core.tensor.spellings import refuse_attribute
from shardwise.nn._losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    linear_cross_entropy,
    mse_loss,
    nll_loss,
)

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "logsigmoid",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "relu",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "swiglu",
    "tanh",
]


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return ops.relu(x)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return ops.leaky_relu(x, negative_slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return ops.elu(x, alpha)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without its overflow."""
    return ops.softplus(x)


def logsigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without its underflow."""
    with naming("logsigmoid", x=x):
        return -ops.softplus(ops.negative(x))


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return ops.silu(x)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up` for two tensors of one shape, in one pass. Backward keeps only those two."""
    return ops.swiglu(gate, up)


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
    """`x @ weight + bias`, for a `weight` of shape [n_in, n_out].

    A float32 `x` with a 16-bit `weight` gives float32, just as if the weight had been converted first.
    """
    return ops.linear(x, weight, bias)


def embedding(ids: Tensor, weight: Tensor, *, sparse: bool = False, dtype: DTypeLike | None = None) -> Tensor:
    """Row `id` of `weight` for each of `ids`. If `sparse`, `weight.grad` is a `SelectedRows` of just those rows.

    The rows have the table's dtype, or else `dtype`, such as float32 for a 16-bit table.
    """
    return ops.embedding(ids, weight, sparse, dtype)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Zero mean and unit variance over the last dimension, times `weight`, plus `bias`."""
    _refuse_shape("layer_norm", weight)
    return ops.layer_norm(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Unit root mean square over the last dimension, times `weight`."""
    _refuse_shape("rms_norm", weight)
    with naming("rms_norm", x=x, weight=weight):
        return ops._rms_norm(x, weight, eps)


def normalize(x: Tensor, p: float = 2, axis: int = -1, eps: float = 1e-12) -> Tensor:
    """`x` over its `p`-norm along `axis`, or over `eps` if that is larger."""
    return ops.normalize(x, p, axis, eps)


def cosine_similarity(x: Tensor, y: Tensor, axis: int = -1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the lines of `x` and `y` along `axis`."""
    with naming("cosine_similarity", x=x, y=y, axis=axis):
        x, y = ops.broadcast_tensors([x, y])
        return (normalize(x, 2, axis, eps) * normalize(y, 2, axis, eps)).sum(axis)


def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, generator: Generator | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the mean. The mask ignores the layout."""
    with naming("dropout", x=x, p=p):
        _require_probability("p", p)
        return ops._dropout(x, float(p), next_key(generator)) if training and p else +as_tensor(x)


def rotary_embedding(
    x: Tensor, positions: Tensor | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turn pair i of the features of `x` [..., seq, d] by the angle `position * base ** (-2 * i / d)`.

    Pair i is the features i and i + d / 2, or if `interleaved`, 2i and 2i + 1. `positions` is [seq] or
    such as [batch, 1, seq], and by default counts from 0.
    """
    return ops.rotary_embedding(x, positions, base=base, interleaved=interleaved)


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    segment_ids: Tensor | None = None,
    key_segment_ids: Tensor | None = None,
    window: int | None = None,
    query_offset: int = 0,
) -> Tensor:
    """`softmax(q @ k.T * scale) @ v` on [batch, heads, seq, d]; `scale` is by default `1 / sqrt(d)`.

    `k` and `v` may have fewer heads than `q`, each of which then serves that many neighbouring heads of `q`. `v` may
    have another width than `k`. A query that sees nothing gives zeros. Memory is linear in the context, except with
    `attn_mask`, which keeps a weight for each query and key. A long sequence that is split is never gathered.

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        is_causal: Whether a query sees only the keys up to its own position.
        attn_mask: True where a query may look, or floats to add to the scores. It broadcasts to
            [batch, heads, queries, keys].
        dropout_p: The probability of dropping each weight.
        scale: What the scores are multiplied by.
        segment_ids: Integers [batch, queries], for packed documents and padding. A query sees only the keys that have
            its id. A negative id marks padding, which sees nothing and is seen by nothing.
        key_segment_ids: Integers [batch, keys]; by default `segment_ids`.
        window: A query sees only the keys that are less than this many positions away. If causal, that makes `window`
            keys, with its own.
        query_offset: The position of the first query among the keys, such as the length of a cache before it.
    """
    if hasattr(is_causal, "shape") and is_causal.shape:
        raise TypeError("scaled_dot_product_attention: the fourth argument is is_causal; pass a mask as attn_mask=")
    key = None
    if dropout_p:
        with naming("scaled_dot_product_attention", q=q, dropout_p=dropout_p):
            _require_probability("dropout_p", dropout_p)
        key = next_key(None)
    return ops.scaled_dot_product_attention(
        q,
        k,
        v,
        is_causal,
        attn_mask=attn_mask,
        scale=scale,
        dropout_p=dropout_p,
        dropout_key=key,
        segment_ids=segment_ids,
        key_segment_ids=key_segment_ids,
        window=window,
        query_offset=query_offset,
    )


def _require_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1")


def _refuse_shape(function: str, weight: object) -> None:
    if isinstance(weight, tuple | list) and len(weight) == 1 and isinstance(weight[0], int):
        raise TypeError(f"{function}: the second argument is the weight, not a shape")


add_hints(globals(), __all__)
if not TYPE_CHECKING:  # which would take any name for one of ours
    __getattr__ = functools.partial(refuse_attribute, __name__)
