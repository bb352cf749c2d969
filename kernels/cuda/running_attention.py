"""The loops of `ops/running_attention.py`, through cuBLAS. Hidden keys are masked, and not skipped."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.attention import BLOCK, product
from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.math.philox import uniform
from shardwise.kernels.runtime.jit import Array


def absorb(q: Array, k: Array, v: Array, pairs: Any, state: Array) -> None:
    for block, weights, is_visible, gains in _scores(q, k, pairs):
        own = state[block]
        earlier = own[..., -2:-1].copy()
        largest = np.maximum(earlier, weights.max(axis=-1, keepdims=True))
        is_unshifted = largest == -math.inf
        weights -= np.where(is_unshifted, 0, largest)
        np.exp(weights, weights)
        own *= np.exp(np.where(earlier == largest, 0, earlier - largest))
        own[..., -2:-1] = largest
        # Scores that are all -inf give NaN in the end, and the sum tells that from seeing nothing.
        own[..., -1:] += weights.sum(axis=-1, keepdims=True) + is_unshifted * is_visible.any(axis=-1, keepdims=True)
        weights *= gains
        own[..., :-2] += product(weights, v)


def absorb_grad(q: Array, k: Array, v: Array, given: Array, pairs: Any, dq: Array, dk: Array, dv: Array) -> None:
    for block, weights, _, gains in _scores(q, k, pairs):
        own = given[block]
        weights -= own[..., -3:-2]
        np.exp(weights, weights)
        weights *= own[..., -2:-1]
        grads = (product(own[..., :-3], v.swapaxes(1, 2)) * gains - own[..., -1:]) * weights * pairs.scale
        weights *= gains
        dq[block] += product(grads, k)
        dk += product(grads.swapaxes(1, 2), q[block])
        dv += product(weights.swapaxes(1, 2), own[..., :-3])


def _scores(q: Array, k: Array, pairs: Any) -> Iterator[tuple[Any, Array, Array, Any]]:
    """The index of each block of queries, its scores, which of those are visible, and what dropout makes of them."""
    real, p = q.dtype.type, pairs.dropout_p
    for member in range(q.shape[1]):
        for first in range(0, q.shape[2], BLOCK):
            block = np.s_[:, member, first : first + BLOCK]
            gains: Any = 1
            scores = product(q[block], k.swapaxes(1, 2))
            is_visible = np.empty(scores.shape, np.bool_, like=q)
            _see.each(scores.size, is_visible, pairs.ids, pairs.key_ids, pairs.bounds, first)
            if p:
                gains = np.empty_like(scores)
                kept, digits = real(1 / (1 - p) if p < 1 else 0), np.finfo(real).nmant + 1
                _drop.each(
                    scores.size,
                    gains,
                    pairs.rows[block].copy(),
                    pairs.columns,
                    pairs.dropout_key,
                    real(p),
                    kept,
                    digits,
                )
            yield block, np.where(is_visible, scores * pairs.scale, -math.inf), is_visible, gains


@CudaKernel
def _see(is_visible: Array, ids: Array, key_ids: Array, bounds: Array, first: int) -> None:
    _, queries, keys = is_visible.shape
    for n in range(cuda.grid(1), is_visible.size, cuda.gridsize(1)):
        head, i, j = n // (keys * queries), n // keys % queries, n % keys
        sees = bounds[first + i, 0] <= j < bounds[first + i, 1]
        if sees and ids.size > 0:
            sees = ids[head, first + i] >= 0 and ids[head, first + i] == key_ids[head, j]
        is_visible[head, i, j] = sees


@CudaKernel
def _drop(gains: Array, rows: Array, columns: Array, key: Array, p: Any, kept: Any, digits: int) -> None:
    _, queries, keys = gains.shape
    for n in range(cuda.grid(1), gains.size, cuda.gridsize(1)):
        head, i, j = n // (keys * queries), n // keys % queries, n % keys
        draw = uniform(key[0], key[1], np.uint64(rows[head, i] + columns[j]), digits, gains.dtype.type)
        gains[head, i, j] = kept if draw >= p else 0
