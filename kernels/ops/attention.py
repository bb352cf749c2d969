"""Scaled dot-product attention on [..., heads, sequence, features] arrays, which may be strided.

The loops get keys and values as [batch, heads, keys, features]. Queries, and all that is shaped like them, are
[batch, heads, group, queries, features], where a group is the heads of the queries that share one head of the keys.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array


class Options(NamedTuple):
    is_causal: bool
    scale: float
    window: int | None = None


class Sight(NamedTuple):
    """Which keys a rank's queries see: query i those from `low + i` up to `high + i`, if they have its segment id."""

    low: int
    high: int
    first: int  # the place of query 0 among those of all ranks
    ids: Array | None  # [batch, queries]
    key_ids: Array | None  # [batch, keys]


def attend(
    q: Array,
    k: Array,
    v: Array,
    options: Options,
    ids: Array | None,
    key_ids: Array | None,
    offset: Array | None,
    out: Array,
    boxes: Any,
) -> None:
    if out.size:
        sight, span = _sight(options, ids, key_ids, offset, boxes)
        (q, out), (k, v) = _grouped((q, out), (k, v), span)
        backend(out).attention.attend(q, k, v, sight, q.dtype.type(options.scale), out)


def attend_grad(
    upstream: Array,
    q: Array,
    k: Array,
    v: Array,
    options: Options,
    ids: Array | None,
    key_ids: Array | None,
    offset: Array | None,
    q_grad: Array,
    k_grad: Array,
    v_grad: Array,
    boxes: Any,
) -> None:
    k_grad.fill(0)
    v_grad.fill(0)
    if not upstream.size:
        q_grad.fill(0)
        return
    sight, span = _sight(options, ids, key_ids, offset, boxes)
    (upstream, q, dq), (k, v, dk, dv) = _grouped((upstream, q, q_grad), (k, v, k_grad, v_grad), span)
    backend(q).attention.attend_grad(upstream, q, k, v, sight, q.dtype.type(options.scale), dq, dk, dv)


def reach_of(options: Options, offset: int, queries: int, keys: int) -> tuple[int, int]:
    """By their positions, query i sees the keys from `low + i` up to `high + i`."""
    reach = options.window or offset + queries + keys
    return offset + 1 - reach, offset + (1 if options.is_causal else reach)


def _sight(
    options: Options, ids: Array | None, key_ids: Array | None, offset: Array | None, boxes: Any
) -> tuple[Sight, slice]:
    """Also returns the keys within reach of any rank's queries, from the first of which the `Sight` counts.

    The others are never read. So the spare room of a cache costs nothing, and neither does what has left a window.
    """
    first, queries, keys = boxes.q.start[-2], boxes.q.global_shape[-2], boxes.k.shape[-2]
    low, high = reach_of(options, 0 if offset is None else int(offset), queries, keys)
    span = slice(min(max(low, 0), keys), min(max(high + queries - 1, 0), keys))
    if ids is not None and key_ids is not None:
        ids, key_ids = _by_batch(ids, boxes.q.shape), _by_batch(key_ids, boxes.k.shape)[:, span]
    return Sight(low + first - span.start, high + first - span.start, first, ids, key_ids), span


def _grouped(like_q: tuple[Array, ...], like_k: tuple[Array, ...], span: slice) -> tuple[list[Array], list[Array]]:
    *outer, heads = (1, *like_k[0].shape[:-2])
    batch, group = math.prod(outer), (1, *like_q[0].shape)[-3] // heads
    return (
        [x.reshape(batch, heads, group, *x.shape[-2:]) for x in like_q],
        [x.reshape(batch, heads, *x.shape[-2:])[:, :, span] for x in like_k],
    )


def _by_batch(ids: Array, shape: tuple[int, ...]) -> Array:
    spread = np.empty((*shape[:-3], shape[-2]), np.int64, like=ids)
    spread[...] = ids
    return spread.reshape(math.prod(shape[:-3]), shape[-2])
