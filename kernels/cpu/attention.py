"""Attention by blocks of queries. Only one block's scores exist at a time, and backward computes them again.

Under a causal mask a block stops at the last key that it sees, which saves nearly half of the work. But a hidden key's
weight of 0 times an infinity is NaN, so where one may arise no key is skipped, and blocks and layouts cannot matter.
"""

import math
from typing import Any

import numpy as np

from shardwise.kernels.cpu import gemm
from shardwise.kernels.cpu.softmax import softmax_grad_lines, softmax_lines
from shardwise.kernels.runtime.jit import Array, outlined, strided
from shardwise.kernels.runtime.threads import threaded

_BLOCK = 32


def attend(q: Array, k: Array, v: Array, first_sees: int, scale: Any, out: Array) -> None:
    _attend(*_by_head(q, k, v, out), first_sees, scale)


def attend_grad(upstream: Array, q: Array, k: Array, v: Array, first_sees: int, scale: Any, *grads: Array) -> None:
    _attend_grad(*_by_head(upstream, q, k, v, *grads), first_sees, scale)


def _by_head(*arrays: Array) -> list[Array]:
    """As [outer, inner, sequence, features] with contiguous rows. The longer dimension is first, for the threads."""
    *outer, inner = (1, *arrays[0].shape[:-2])
    lengths = math.prod(outer), inner
    usable = [x if x.strides[-1] == x.itemsize or not x.size else x.copy() for x in arrays]
    return [x.reshape(lengths + x.shape[-2:]).swapaxes(0, 1 if lengths[0] < inner else 0) for x in usable]


@outlined
def _is_bounded(x: Array, zeros: Array, packed: Array) -> bool:
    """Whether it is finite, and too small for a product of two rows to overflow. A product is the quickest test."""
    large = np.full((1, len(x)), 2.0**72 if x.itemsize == 4 else 2.0**520, x.dtype)  # 256 times the root of the largest
    sums = np.empty((1, x.shape[1]), x.dtype)
    gemm.multiply(large, x, zeros, sums, packed)
    total = 0.0
    for value in sums[0]:
        total += value
    return math.isfinite(total)


@outlined
def _weights(
    q: Array, k: Array, first_sees: int, skips: bool, scale: Any, zeros: Array, packed: Array, space: Array
) -> Array:
    """[queries, keys], in `space`. If it `skips`, only the keys that the last query sees."""
    keys = min(first_sees + len(q) - 1, len(k)) if skips else len(k)
    scores = space[: len(q) * keys].reshape(len(q), keys)
    gemm.multiply(q, k[:keys].T, zeros, scores, packed)
    hidden = scores.dtype.type(-np.inf)
    for i in range(len(q)):
        visible = np.int32(min(first_sees + i, keys))
        for j in range(keys):
            scaled = scores[i, j] * scale
            scores[i, j] = scaled if np.int32(j) < visible else hidden
    softmax_lines(scores, scores)
    return scores


def _forward(q: Array, k: Array, v: Array, out: Array, first_sees: int, scale: Any) -> None:
    packed, space = gemm.packing_buffer(q), np.empty(_BLOCK * k.shape[2], q.dtype)
    zeros = np.zeros((1, max(k.shape[2], v.shape[3])), q.dtype)
    for head in np.ndindex(q.shape[:2]):
        skips = first_sees < k.shape[2] and _is_bounded(v[head], zeros, packed)
        for first in range(0, q.shape[2], _BLOCK):
            block = slice(first, first + _BLOCK)
            weights = _weights(q[head][block], k[head], first_sees + first, skips, scale, zeros, packed, space)
            gemm.multiply(weights, v[head][: weights.shape[1]], zeros, out[head][block], packed)


def _backward(
    upstream: Array, q: Array, k: Array, v: Array, dq: Array, dk: Array, dv: Array, first_sees: int, scale: Any
) -> None:
    packed, space = gemm.packing_buffer(q), np.empty((3, _BLOCK * k.shape[2]), q.dtype)
    zeros = np.zeros((1, max(k.shape[2], k.shape[3], v.shape[3])), q.dtype)
    for head in np.ndindex(q.shape[:2]):
        skips = first_sees < k.shape[2]
        for operand in (upstream, q, k, v):
            skips = skips and _is_bounded(operand[head], zeros, packed)
        for first in range(0, q.shape[2], _BLOCK):
            block = slice(first, first + _BLOCK)
            queries, given = q[head][block], upstream[head][block]
            weights = _weights(queries, k[head], first_sees + first, skips, scale, zeros, packed, space[0])
            seen, weights_grad = slice(0, weights.shape[1]), space[1][: weights.size].reshape(weights.shape)
            scores_grad = space[2][: weights.size].reshape(weights.shape)
            gemm.multiply(given, v[head][seen].T, zeros, weights_grad, packed)
            softmax_grad_lines(weights_grad, weights, scale, scores_grad)
            gemm.multiply(scores_grad, k[head][seen], zeros, dq[head][block], packed)
            gemm.multiply(scores_grad.T, queries, dk[head][seen], dk[head][seen], packed)
            gemm.multiply(weights.T, given, dv[head][seen], dv[head][seen], packed)


_attend = threaded("q", "k", "v", "out", weight=16)(strided(_forward, reads=3))
_attend_grad = threaded("upstream", "q", "k", "v", "dq", "dk", "dv", weight=32)(strided(_backward, reads=4))
