"""Scaled dot-product attention. Batch, heads and queries may be split; each query needs all its keys."""

from typing import Any, NamedTuple

from shardwise.core import FLOATS, Factors, Meta, Tensor, composite, op
from shardwise.kernels.cpu import attention
from shardwise.kernels.jit import Array

_SAMPLES: list[Any] = [((2, 3, 5, 4), (2, 3, 5, 4), (2, 3, 5, 4), True), ((2, 3, 4), (2, 5, 4), (2, 5, 2), False)]


@composite(samples=_SAMPLES)
def scaled_dot_product_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    """`softmax(q @ k.T / sqrt(d)) @ v` on [batch, heads, seq, d]. If causal, query i sees keys 0 to i."""
    return _attention(q, k, v, is_causal).out


class Attended(NamedTuple):
    out: Meta
    weights: Meta


@op(spmd=Factors("... i d, ... j d, ... j e -> ... i e, ... i j", whole="j d e"), samples=_SAMPLES)
def _attention(q: Meta, k: Meta, v: Meta, is_causal: bool) -> Attended:
    if q.ndim < 2 or q.ndim != k.ndim or k.shape[:-2] + k.shape[-1:] != q.shape[:-2] + q.shape[-1:]:
        raise ValueError("q must be [..., queries, d] and k [..., keys, d], with the same leading dimensions")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError("v must match k in all but the last dimension")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError("q, k and v must have one dtype; convert with astype()")
    return Attended(Meta(q.shape[:-1] + v.shape[-1:], q.dtype), Meta(q.shape[:-1] + k.shape[-2:-1], q.dtype))


@_attention.kernel("cpu", dtypes=FLOATS, strided=True)
def _(q: Array, k: Array, v: Array, is_causal: bool, out: Array, weights: Array, boxes: Any) -> None:
    attention.attend(q, k, v, is_causal, boxes.q.start[-2], out, weights)


class Gradients(NamedTuple):
    q_grad: Meta
    k_grad: Meta
    v_grad: Meta


@op(
    spmd=Factors("... i e, ... i d, ... j d, ... j e, ... i j -> ... i d, ... j d, ... j e", summed="i", whole="j d e"),
    samples=[((2, 3, 2), (2, 3, 4), (2, 5, 4), (2, 5, 2), (2, 3, 5))],
)
def _attention_grad(upstream: Meta, q: Meta, k: Meta, v: Meta, weights: Meta) -> Gradients:
    return Gradients(q, k, v)


_attention.grad(lambda grad_out, q, k, v, weights: _attention_grad(grad_out, q, k, v, weights))
_attention_grad.kernel("cpu", dtypes=FLOATS, strided=True)(attention.attend_grad)

OPS = [scaled_dot_product_attention, _attention, _attention_grad]
