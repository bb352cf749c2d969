"""Moving rows to their slots, and mixing those that come back."""

import numpy as np

from shardwise.kernels.cpu.lines import line_dot
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, compiled
from shardwise.kernels.runtime.threads import threaded


def slots_of(ids: Array, counts: Array) -> Array:
    slots = np.empty(ids.shape, np.int64)
    _assign_slots(ids.ravel(), np.cumsum(counts) - counts, slots.ravel())
    return slots


@compiled
def _assign_slots(choices: Array, next_slot: Array, slots: Array) -> None:
    for i in range(choices.size):
        if choices[i] < 0:
            slots[i] = -1
        else:
            slots[i] = next_slot[choices[i]]
            next_slot[choices[i]] += 1


@compiled
def to_slots(x: Array, slots: Array, out: Array) -> None:
    for token in range(slots.shape[0]):
        for choice in range(slots.shape[1]):
            if slots[token, choice] >= 0:
                source, target = x[token, min(choice, x.shape[1] - 1)], out[slots[token, choice]]
                for k in range(source.size):
                    target[k] = source[k]


@compiled
def sum_slots(sorted_rows: Array, slots: Array, out: Array) -> None:
    for token in range(slots.shape[0]):
        total = out[token]
        for k in range(total.size):
            total[k] = 0
        for choice in range(slots.shape[1]):
            if slots[token, choice] >= 0:
                line = sorted_rows[slots[token, choice]]
                for k in range(total.size):
                    total[k] += line[k]


@compiled
def weighted_sum(x: Array, weights: Array, out: Array) -> None:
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
def weighted_sum_grad(grad: Array, x: Array, weights: Array, x_grad: Array, weights_grad: Array) -> None:
    tokens, choices = weights.shape
    for token in range(tokens):
        for choice in range(choices):
            row, weight = token * choices + choice, weights[token, choice]
            weights_grad[token, choice] = line_dot(grad[token], x[row])
            source, target = grad[token], x_grad[row]
            for k in range(source.size):
                target[k] = weight * source[k]


@threaded("gate", "up", "weights", "out", weight=2)
@compiled
def weighted_swiglu(gate: Array, up: Array, weights: Array, out: Array) -> None:
    for row in range(out.shape[0]):
        gates, ups, weight, target = gate[row], up[row], weights[row, 0], out[row]
        for k in range(target.size):
            target[k] = scalar.swiglu(gates[k], ups[k]) * weight


@threaded("grad", "gate", "up", "weights", "gate_grad", "up_grad", "weights_grad", weight=2)
@compiled
def weighted_swiglu_grad(
    grad: Array, gate: Array, up: Array, weights: Array, gate_grad: Array, up_grad: Array, weights_grad: Array
) -> None:
    for row in range(grad.shape[0]):
        grads, gates, ups, weight = grad[row], gate[row], up[row], weights[row, 0]
        to_gate, to_up = gate_grad[row], up_grad[row]
        for k in range(grads.size):
            g, a, b = grads[k], gates[k], ups[k]
            to_gate[k], to_up[k] = scalar.swiglu_gate_grad(g * weight, a, b), scalar.swiglu(a, g)
        weights_grad[row, 0] = line_dot(to_up, ups)
        for k in range(grads.size):
            to_up[k] *= weight
