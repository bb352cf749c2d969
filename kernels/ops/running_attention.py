"""Attention that takes its keys a block at a time, under a running softmax.

Queries are [heads, group, queries, d], and a block is [keys, heads, d + e], with each key followed by its value. A
query's *state* is its weighted sum of values, then its largest score and its sum of weights so far. Backward is *given*
its upstream gradient, then that score, the inverse of that sum, and the product of the gradient and the result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from shardwise.kernels.ops.elementwise import convert
from shardwise.kernels.runtime.devices import backend, count_flops, is_meta
from shardwise.kernels.runtime.jit import Array


class Pairs(NamedTuple):
    """Which keys of a block the queries see, and which of those they drop. Ids have no entries if there are none."""

    bounds: Array  # [queries, 2]: the first key that its position lets it see, and the end of those. Both ascend
    ids: Array  # [heads, queries]
    key_ids: Array  # [heads, keys]
    rows: Array  # [heads, group, queries]: the index of its first weight among those of all ranks
    columns: Array  # [keys]: what each adds to that index
    dropout_key: Array
    dropout_p: float
    scale: float
    seen: int  # the number of pairs within the bounds, for one head


def widened(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return array
    wide = np.empty(array.shape, dtype, like=array)
    if not is_meta(array):
        convert(array, wide)
    return wide


def empty_state(q: Array, width: int) -> Array:
    state = np.zeros((*q.shape[:-1], width + 2), q.dtype, like=q)
    state[..., -2] = -math.inf
    return state


def absorb(q: Array, block: Array, pairs: Pairs, state: Array) -> None:
    if is_meta(q):
        count_flops(q, _flops(q, block, pairs))
    elif block.size and state.size:
        backend(q).running_attention.absorb(q, *_keys_and_values(block, q), pairs, state)


def finish(state: Array) -> None:
    """The sums become the results, and the sum of the weights its inverse. A query that saw nothing gets zeros."""
    if not is_meta(state):
        largest, total = state[..., -2], state[..., -1]
        is_unshifted = largest == -math.inf
        with np.errstate(all="ignore"):
            total[...] = np.where(is_unshifted, np.where(total == 0, total, total * math.nan), 1 / total)
            largest[...] = np.where(is_unshifted, 0, largest)
            state[..., :-2] *= state[..., -1:].copy()


def expected(upstream: Array, out: Array) -> Array:
    """The mean of a query's gradients of its weights, under those weights."""
    with np.errstate(all="ignore"):
        return upstream[..., 0] if is_meta(out) else (upstream * out).sum(axis=-1)


def absorb_grad(q: Array, block: Array, pairs: Pairs, given: Array, q_grad: Array) -> Array:
    """Adds to `q_grad`, and returns the block's gradient."""
    block_grad = np.zeros(block.shape, block.dtype, like=block)
    if is_meta(q):
        count_flops(q, 2 * _flops(q, block, pairs))
    elif block.size and given.size:
        backend(q).running_attention.absorb_grad(
            q, *_keys_and_values(block, q), given, pairs, q_grad, *_keys_and_values(block_grad, q)
        )
    return block_grad


def _keys_and_values(block: Array, q: Array) -> tuple[Array, Array]:
    by_head = block.swapaxes(0, 1)
    return by_head[..., : q.shape[-1]], by_head[..., q.shape[-1] :]


def _flops(q: Array, block: Array, pairs: Pairs) -> int:
    """As for attention that has all its keys."""
    return 4 * q.shape[0] * q.shape[1] * pairs.seen * block.shape[-1]
