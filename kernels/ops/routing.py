"""Sorting tokens' rows by the expert that they chose, and back. The id -1 is a dropped choice, and has no slot."""

import numpy as np

from shardwise.kernels.runtime.devices import backend, is_meta
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import bits, contiguous, filled, rows


def slots_of(ids: Array, counts: Array) -> Array:
    """Each choice's slot once they are stably sorted by expert. `counts`, on the host, are the true counts of `ids`.

    The choices [[2, 0], [0, -1]] have the counts [2, 0, 1] and the slots [[2, 0], [1, -1]].
    """
    return np.empty_like(ids) if is_meta(ids) else backend(ids).routing.slots_of(ids, counts)


def slots_within(slots: Array, start: int, stop: int) -> Array:
    """The slots from `start` up to `stop`, counted from `start`. The other choices have none."""
    return slots if is_meta(slots) else np.where((slots >= start) & (slots < stop), slots - start, -1)


def positions_of(slots: Array, count: int) -> Array:
    """For each of the `count` slots, the flat position of the choice that has it."""
    positions = np.empty((count, 1), np.int64, like=slots)
    to_slots(np.arange(slots.size, like=slots).reshape(-1, 1, 1), slots.reshape(-1, 1), positions)
    return positions.ravel()


def tokens_of(slots: Array, count: int) -> Array:
    """For each of `count` slots, the token that has it, or 0 if none has. `slots` is [tokens, k]."""
    tokens = filled((count, 1), 0, np.int64, slots)
    if not is_meta(slots):
        to_slots(np.arange(len(slots), like=slots).reshape(-1, 1, 1), slots, tokens)
    return tokens.reshape(count)


def to_slots(x: Array, slots: Array, out: Array) -> None:
    """`out[slots[t, j]] = x[t, j]`, where `x` is [..., k, width], or [..., 1, width] if all k choices share a row."""
    if not is_meta(x, slots, out):
        backend(out).routing.to_slots(bits(contiguous(x).reshape(len(slots), *x.shape[-2:])), slots, bits(out))


def from_slots(sorted_rows: Array, slots: Array, out: Array) -> None:
    """A dropped choice gets zeros."""
    if not is_meta(sorted_rows, slots, out):
        backend(out).gather.take_rows(bits(contiguous(sorted_rows))[None], slots.ravel(), bits(rows(out))[None])


def sum_slots(sorted_rows: Array, slots: Array, out: Array) -> None:
    """`out[t]` is the sum of `sorted_rows[slots[t, j]]` over the choices j that have a slot."""
    if not is_meta(sorted_rows, slots, out):
        backend(out).routing.sum_slots(contiguous(sorted_rows), slots, rows(out))


def weighted_sum(x: Array, weights: Array, out: Array) -> None:
    """[..., k, width] and [..., k] to [..., width]."""
    backend(out).routing.weighted_sum(rows(x), rows(weights), rows(out))


def weighted_sum_grad(upstream: Array, x: Array, weights: Array, x_grad: Array, weights_grad: Array) -> None:
    backend(x).routing.weighted_sum_grad(rows(upstream), rows(x), rows(weights), rows(x_grad), rows(weights_grad))


def weighted_swiglu(gate: Array, up: Array, weights: Array, out: Array) -> None:
    """[rows, hidden] twice, and [rows, 1]."""
    backend(out).routing.weighted_swiglu(gate, up, weights, out)


def weighted_swiglu_grad(
    upstream: Array, gate: Array, up: Array, weights: Array, gate_grad: Array, up_grad: Array, weights_grad: Array
) -> None:
    backend(gate).routing.weighted_swiglu_grad(upstream, gate, up, weights, gate_grad, up_grad, weights_grad)
