"""Attention by blocks of queries, through cuBLAS. Only one block's scores exist at a time."""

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
from shardwise.kernels.runtime.shapes import rows

BLOCK = 512


def attend(q: Array, k: Array, v: Array, first_sees: int, scale: Any, out: Array) -> None:
    for block, weights in _weights(q, k, first_sees, scale):
        out[block] = _product(weights, v)


def attend_grad(
    upstream: Array, q: Array, k: Array, v: Array, first_sees: int, scale: Any, dq: Array, dk: Array, dv: Array
) -> None:
    for block, weights in _weights(q, k, first_sees, scale):
        weights_grad, scores_grad = _product(upstream[block], v.swapaxes(-1, -2)), np.empty_like(weights)
        softmax_grad_rows(rows(weights_grad), rows(weights), scale, rows(scores_grad))
        dq[block] = _product(scores_grad, k)
        apply(scalar.add, dk, dk, _product(scores_grad.swapaxes(-1, -2), q[block]))
        apply(scalar.add, dv, dv, _product(weights.swapaxes(-1, -2), upstream[block]))


def _weights(q: Array, k: Array, first_sees: int, scale: Any) -> Iterator[tuple[Any, Array]]:
    """The index of each block, and its weights."""
    for first in range(0, q.shape[-2], BLOCK):
        block = np.s_[..., first : first + BLOCK, :]
        scores = _product(q[block], k.swapaxes(-1, -2))
        _scale_and_mask.each(scores.size, rows(scores), scores.shape[-2], first_sees + first, scale)
        weights = np.empty_like(scores)
        softmax_rows(rows(scores), rows(weights))
        yield block, weights


def _product(x: Array, y: Array) -> Array:
    out = np.empty(x.shape[:-1] + y.shape[-1:], x.dtype, like=x)
    np.matmul(x, y, out)
    return out


@CudaKernel
def _scale_and_mask(scores: Array, queries: int, first_sees: int, scale: Any) -> None:
    for i in range(cuda.grid(1), scores.size, cuda.gridsize(1)):
        row, k = i // scores.shape[1], i % scores.shape[1]
        scores[row, k] = scores[row, k] * scale if k < first_sees + row % queries else scores.dtype.type(-math.inf)
