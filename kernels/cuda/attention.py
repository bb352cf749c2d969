"""Attention by blocks of queries, through cuBLAS. Only one block's scores exist at a time.

A block skips the keys that its positions hide. Those that segment ids hide are only masked, since to find them would be
to wait for the device. Blocks are counted over all ranks' queries, so the layout does not change what is skipped.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.elementwise import apply
from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.cuda.softmax import softmax_grad_rows, softmax_rows
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import contiguous, rows

BLOCK = 512


def attend(q: Array, k: Array, v: Array, sight: Any, scale: Any, out: Array) -> None:
    for block, seen, weights in _weights(q, k, sight, scale):
        out[block] = product(weights, v[seen]).reshape(out[block].shape)


def attend_grad(
    upstream: Array, q: Array, k: Array, v: Array, sight: Any, scale: Any, dq: Array, dk: Array, dv: Array
) -> None:
    for block, seen, weights in _weights(q, k, sight, scale):
        given = _stacked(upstream[block])
        weights_grad, scores_grad = product(given, v[seen].swapaxes(-1, -2)), np.empty_like(weights)
        softmax_grad_rows(rows(weights_grad), rows(weights), scale, rows(scores_grad))
        dq[block] = product(scores_grad, k[seen]).reshape(dq[block].shape)
        for total, left, right in ((dk, scores_grad, _stacked(q[block])), (dv, weights, given)):
            term = product(left.swapaxes(-1, -2), right)
            apply(scalar.add, term, term, contiguous(total[seen]))
            total[seen] = term


def _weights(q: Array, k: Array, sight: Any, scale: Any) -> Iterator[tuple[Any, Any, Array]]:
    """The index of each block, that of the keys which it sees, and its weights."""
    absent = np.empty((0, 0), np.int64, like=q)
    ids, key_ids = (absent, absent) if sight.ids is None else (sight.ids, contiguous(sight.key_ids))
    for edge in range(-(sight.first % BLOCK), q.shape[3], BLOCK):
        first, start = max(edge, 0), max(sight.low + edge, 0)
        block = np.s_[..., first : edge + BLOCK, :]
        seen = np.s_[..., start : max(sight.high + edge + BLOCK - 1, 0), :]
        scores = product(_stacked(q[block]), k[seen].swapaxes(-1, -2))
        weights = np.empty_like(scores)
        shape = len(q), q.shape[1] * q.shape[2], q[block].shape[3], scores.shape[-1]
        where = ids, key_ids, sight.low, sight.high, first, start
        _mask.each(scores.size, scores.reshape(shape), *where, scale, q.dtype.type(-math.inf))
        softmax_rows(rows(scores), rows(weights))
        # The softmax of a query that sees nothing is NaN.
        _mask.each(weights.size, weights.reshape(shape), *where, q.dtype.type(1), q.dtype.type(0))
        yield block, seen, weights


def _stacked(block: Array) -> Array:
    """The rows of a group's heads as one matrix, so that their keys need no copies."""
    batch, heads, group, queries, width = block.shape
    return block.reshape(batch, heads, group * queries, width)


def product(x: Array, y: Array) -> Array:
    out = np.empty(x.shape[:-1] + y.shape[-1:], x.dtype, like=x)
    np.matmul(x, y, out)
    return out


@CudaKernel
def _mask(
    scores: Array, ids: Array, key_ids: Array, low: int, high: int, first: int, start: int, scale: Any, hidden: Any
) -> None:
    """Scale the scores of the queries from `first` and the keys from `start`, or replace them by `hidden`."""
    _, heads, queries, keys = scores.shape
    for n in range(cuda.grid(1), scores.size, cuda.gridsize(1)):
        batch, head, i, j = n // (keys * queries * heads), n // (keys * queries) % heads, n // keys % queries, n % keys
        is_visible = low + first + i <= start + j < high + first + i
        if is_visible and ids.size > 0:
            is_visible = ids[batch, first + i] >= 0 and ids[batch, first + i] == key_ids[batch, start + j]
        scores[batch, head, i, j] = scores[batch, head, i, j] * scale if is_visible else hidden
