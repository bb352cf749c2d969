"""Scaled dot-product attention. Batch, heads and queries may be split; each query needs all its keys."""

import math
from typing import Any, NamedTuple

import numpy as np

from shardwise.core import (
    FLOATS,
    Factors,
    Meta,
    Tensor,
    arithmetic_dtype,
    composite,
    is_float,
    is_grad_enabled,
    op,
    ops,
    widening,
)
from shardwise.kernels import Array
from shardwise.kernels.ops import attention
from shardwise.plugins.axes import broadcasts_to

_SAMPLES: list[Any] = [((2, 3, 5, 4), (2, 3, 5, 4), (2, 3, 5, 4), True), ((2, 3, 4), (2, 5, 4), (2, 5, 2), False)]
_GROUPED = {"q": (4, 3, 2), "k": (2, 5, 2), "v": (2, 5, 3)}


@composite(
    constant="dropout_key",
    samples=[
        *_SAMPLES,
        _GROUPED | {"scale": 0.3},
        _GROUPED | {"is_causal": True, "attn_mask": ~np.eye(3, 5, dtype=bool)},
        _GROUPED | {"attn_mask": (4, 1, 5), "dropout_p": 0.3, "dropout_key": np.array([7, 1], np.uint64)},
    ],
)
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    dropout_key: Tensor | None = None,
) -> Tensor:
    """`softmax(q @ k.T * scale + attn_mask) @ v` on [batch, heads, seq, d]. If causal, query i sees keys 0 to i.

    `dropout_key` is opaque: for dropout, call the function in `nn.functional`, which draws one.
    """
    if q.ndim == k.ndim == v.ndim > 2 and 0 < k.shape[-3] < q.shape[-3] and not q.shape[-3] % k.shape[-3]:
        k, v = (x.repeat(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    if scale is None and attn_mask is None and not dropout_p:
        return _attention(q, k, v, is_causal)
    _check(q, k, v)
    dtype = q.dtype
    q, k, v = (x.astype(arithmetic_dtype(dtype)) for x in (q, k, v))
    if scale is not None:
        q = q * (float(scale) * math.sqrt(max(q.shape[-1], 1)))
    if attn_mask is None and not dropout_p:
        return _attention(q, k, v, is_causal).astype(dtype)
    if attn_mask is not None:
        scores = q.shape[:-1] + k.shape[-2:-1]
        if attn_mask.dtype.kind != "b" and not is_float(attn_mask.dtype):
            raise TypeError("attn_mask must be booleans, True where a query may look, or floats to add to the scores")
        if not broadcasts_to(attn_mask.shape, scores):
            raise ValueError(f"attn_mask must broadcast to the scores' shape, {scores}")
    weights = _weights(q, k, is_causal, attn_mask)
    return ((ops._dropout(weights, dropout_p, dropout_key) if dropout_p else weights) @ v).astype(dtype)


@widening
def _weights(q: Tensor, k: Tensor, is_causal: bool, mask: Tensor | None) -> Tensor:
    """A query that may see no key gets zeros."""
    scores = (q / math.sqrt(max(q.shape[-1], 1))) @ k.mT
    if mask is not None:
        scores = ops.where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + mask.astype(scores.dtype)
    if is_causal:
        scores = ops.where(np.tri(q.shape[-2], k.shape[-2], dtype=np.bool_), scores, -math.inf)
    if mask is None or not scores.size:
        return ops.softmax(scores)
    blind = scores.detach().max(-1, True) == -math.inf
    return ops.where(blind, 0, ops.softmax(ops.where(blind, 0, scores)))


def _check(q: Meta | Tensor, k: Meta | Tensor, v: Meta | Tensor) -> None:
    if q.ndim < 2 or q.ndim != k.ndim or k.shape[:-2] + k.shape[-1:] != q.shape[:-2] + q.shape[-1:]:
        raise ValueError(
            "q must be [..., queries, d] and k [..., keys, d], with the same leading dimensions, except that the heads "
            "of q may be a multiple of those of k"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError("v must match k in all but the last dimension")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError("q, k and v must have one dtype; convert with astype()")


@op(spmd=Factors("... i d, ... j d, ... j e -> ... i e", whole="j d e"), samples=_SAMPLES)
def _attention(q: Meta, k: Meta, v: Meta, is_causal: bool) -> Meta:
    _check(q, k, v)
    return Meta(q.shape[:-1] + v.shape[-1:], q.dtype)


@_attention.kernel("cpu cuda", dtypes=FLOATS, strided=True)
def _(q: Array, k: Array, v: Array, is_causal: bool, out: Array, boxes: Any) -> None:
    attention.attend(q, k, v, is_causal, boxes.q, out)


@_attention.cost
def _flops(q: Meta, k: Meta, v: Meta, is_causal: bool, out: Meta) -> int:
    """A causal mask is taken to save nothing, and backward to compute nothing again."""
    return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


class Gradients(NamedTuple):
    q_grad: Meta
    k_grad: Meta
    v_grad: Meta


@op(
    spmd=Factors("... i e, ... i d, ... j d, ... j e -> ... i d, ... j d, ... j e", summed="i", whole="j d e"),
    samples=[((2, 3, 2), (2, 3, 4), (2, 5, 4), (2, 5, 2), is_causal) for is_causal in (False, True)],
)
def _attention_grad(upstream: Meta, q: Meta, k: Meta, v: Meta, is_causal: bool) -> Gradients:
    return Gradients(q, k, v)


@_attention_grad.kernel("cpu cuda", dtypes=FLOATS, strided=True)
def _(
    upstream: Array,
    q: Array,
    k: Array,
    v: Array,
    is_causal: bool,
    q_grad: Array,
    k_grad: Array,
    v_grad: Array,
    boxes: Any,
) -> None:
    attention.attend_grad(upstream, q, k, v, is_causal, boxes.q, q_grad, k_grad, v_grad)


_attention_grad.cost(
    lambda upstream, q, k, v, is_causal, q_grad, k_grad, v_grad: 2 * _flops(q, k, v, is_causal, upstream)
)


@_attention.grad
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> tuple[Tensor, ...]:
    if not is_grad_enabled():
        return _attention_grad(grad, q, k, v, is_causal)
    weights, seen = _weights(q, k, is_causal, None), grad @ v.mT
    scores = weights * (seen - (seen * weights).sum(-1, True)) / math.sqrt(max(q.shape[-1], 1))
    return scores @ k, scores.mT @ q, weights.mT @ grad


OPS = [scaled_dot_product_attention, _attention, _attention_grad]
