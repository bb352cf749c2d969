"""Scaled dot-product attention on [..., sequence, features] arrays, which may be strided."""

import math
from typing import Any

import numpy as np

from shardwise.kernels.devices import on
from shardwise.kernels.jit import Array
from shardwise.kernels.products import matmul
from shardwise.kernels.shapes import contiguous, rows


def attend(q: Array, k: Array, v: Array, is_causal: bool, first_query: int, out: Array, weights: Array) -> None:
    """`first_query` is the global position of the first row of `q`; under a causal mask, position i sees keys 0..i."""
    scores = np.empty_like(weights)
    matmul(q, k.swapaxes(-1, -2), scores)
    first_sees = first_query + 1 if is_causal else k.shape[-2]
    on(out).softmax.scale_and_mask(rows(scores), q.shape[-2], first_sees, _scale(q))
    on(out).softmax.softmax_rows(rows(scores), rows(weights))
    matmul(weights, v, out)


def attend_grad(
    upstream: Array, q: Array, k: Array, v: Array, weights: Array, q_grad: Array, k_grad: Array, v_grad: Array
) -> None:
    weights_grad, scores_grad = np.empty_like(weights, order="C"), np.empty_like(weights, order="C")
    matmul(weights.swapaxes(-1, -2), upstream, v_grad)
    matmul(upstream, v.swapaxes(-1, -2), weights_grad)
    on(q).softmax.softmax_grad_rows(rows(weights_grad), rows(contiguous(weights)), _scale(q), rows(scores_grad))
    matmul(scores_grad, k, q_grad)
    matmul(scores_grad.swapaxes(-1, -2), q, k_grad)


def _scale(q: Array) -> Any:
    return q.dtype.type(1 / math.sqrt(max(q.shape[-1], 1)))
