"""Sorting tokens' rows by the expert that they chose, and back. The id -1 is a dropped choice, and has no slot."""

import numpy as np

from shardwise.kernels.cpu.gather import take_rows
from shardwise.kernels.cpu.lines import line_dot
from shardwise.kernels.cpu.shapes import bits, rows
from shardwise.kernels.jit import Array, compiled


def slots_of(ids: Array, counts: Array) -> Array:
    """Each choice's slot once they are stably sorted by expert. `counts` must be the true counts of `ids`.

    The choices [[2, 0], [0, -1]] have the counts [2, 0, 1] and the slots [[2, 0], [1, -1]].
    """
    slots = np.empty(ids.shape, np.int64)
    _assign_slots(ids.ravel(), np.cumsum(counts) - counts, slots.ravel())
    return slots


def positions_of(slots: Array, count: int) -> Array:
    """For each of the `count` slots, the flat position of the choice that has it."""
    positions = np.empty((count, 1), np.int64)
    to_slots(np.arange(slots.size).reshape(-1, 1, 1), slots.reshape(-1, 1), positions)
    return positions.ravel()


def to_slots(x: Array, slots: Array, out: Array) -> None:
    """`out[slots[t, j]] = x[t, j]`, where `x` is [..., k, width], or [..., 1, width] if all k choices share a row."""
    _to_slots(bits(np.ascontiguousarray(x).reshape(len(slots), *x.shape[-2:])), slots, bits(out))


def from_slots(sorted_rows: Array, slots: Array, out: Array) -> None:
    """A dropped choice gets zeros."""
    take_rows(bits(np.ascontiguousarray(sorted_rows))[None], slots.ravel(), bits(rows(out))[None])


def weighted_sum(x: Array, weights: Array, out: Array) -> None:
    """[..., k, width] and [..., k] to [..., width]."""
    _weighted_sum(rows(x), rows(weights), rows(out))


def weighted_sum_grad(upstream: Array, x: Array, weights: Array, x_grad: Array, weights_grad: Array) -> None:
    _weighted_sum_grad(rows(upstream), rows(x), rows(weights), rows(x_grad), rows(weights_grad))


@compiled
def _assign_slots(choices: Array, next_slot: Array, slots: Array) -> None:
    for i in range(choices.size):
        if choices[i] < 0:
            slots[i] = -1
        else:
            slots[i] = next_slot[choices[i]]
            next_slot[choices[i]] += 1


@compiled
def _to_slots(x: Array, slots: Array, out: Array) -> None:
    for token in range(slots.shape[0]):
        for choice in range(slots.shape[1]):
            if slots[token, choice] >= 0:
                source, target = x[token, min(choice, x.shape[1] - 1)], out[slots[token, choice]]
                for k in range(source.size):
                    target[k] = source[k]


@compiled
def _weighted_sum(x: Array, weights: Array, out: Array) -> None:
    tokens, choices = weights.shape
    for token in range(tokens):
        total = out[token]
        for k in range(total.size):
            total[k] = 0
        for choice in range(choices):
            line, weight = x[token * choices + choice], weights[token, choice]
            for k in range(total.size):
                total[k] += weight * line[k]


@compiled
def _weighted_sum_grad(grad: Array, x: Array, weights: Array, x_grad: Array, weights_grad: Array) -> None:
    tokens, choices = weights.shape
    for token in range(tokens):
        for choice in range(choices):
            row, weight = token * choices + choice, weights[token, choice]
            weights_grad[token, choice] = line_dot(grad[token], x[row])
            source, target = grad[token], x_grad[row]
            for k in range(source.size):
                target[k] = weight * source[k]
