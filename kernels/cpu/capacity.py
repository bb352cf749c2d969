"""Counting choices of experts, and dropping those beyond a capacity. Ids are int64, a row for each segment of them."""

import numpy as np

from shardwise.kernels.runtime.jit import Array, compiled


@compiled
def count(ids: Array, counts: Array) -> int:
    """Fill `counts` [segments, experts]. Returns how many ids are neither an expert's nor -1."""
    counts[:] = 0
    invalid = 0
    for segment in range(ids.shape[0]):
        for expert in ids[segment]:
            if 0 <= expert < counts.shape[1]:
                counts[segment, expert] += 1
            else:
                invalid += expert != -1
    return invalid


@compiled
def limit(counts: Array, capacity: Array, allowed: Array) -> None:
    """Earlier segments are served first."""
    left = capacity.copy()
    for segment in range(counts.shape[0]):
        for expert in range(counts.shape[1]):
            allowed[segment, expert] = min(counts[segment, expert], left[expert])
            left[expert] -= allowed[segment, expert]


@compiled
def prune(ids: Array, allowed: Array, out: Array) -> None:
    """Within each segment, an expert's first `allowed` choices stay, and the rest become -1."""
    for segment in range(ids.shape[0]):
        left = allowed[segment].copy()
        for i in range(ids.shape[1]):
            expert = ids[segment, i]
            if expert >= 0 and left[expert] > 0:
                left[expert] -= 1
                out[segment, i] = expert
            else:
                out[segment, i] = -1


@compiled
def drop_second(draws: Array, weights: Array, ids: Array, out: Array) -> None:
    """`weights`, `ids` and `out` are [tokens, 2]."""
    for token in range(draws.size):
        out[token, 0] = ids[token, 0]
        out[token, 1] = np.int8(-1) if weights[token, 1] + weights[token, 1] < draws[token] else ids[token, 1]
