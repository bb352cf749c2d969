"""Counting choices of experts, and dropping those beyond a capacity. Ids are int64, a row for each stretch of them."""

import numpy as np

from shardwise.kernels.runtime.jit import Array, compiled


@compiled
def count(ids: Array, counts: Array) -> int:
    """Fill `counts` [stretches, experts]. Returns how many ids are neither an expert's nor -1."""
    counts[:] = 0
    strays = 0
    for stretch in range(ids.shape[0]):
        for expert in ids[stretch]:
            if 0 <= expert < counts.shape[1]:
                counts[stretch, expert] += 1
            else:
                strays += expert != -1
    return strays


@compiled
def limit(counts: Array, capacity: Array, quotas: Array) -> None:
    """Earlier stretches are served first."""
    left = capacity.copy()
    for stretch in range(counts.shape[0]):
        for expert in range(counts.shape[1]):
            quotas[stretch, expert] = min(counts[stretch, expert], left[expert])
            left[expert] -= quotas[stretch, expert]


@compiled
def prune(ids: Array, quotas: Array, out: Array) -> None:
    """Within each stretch, an expert's first `quotas` choices stay, and the rest become -1."""
    for stretch in range(ids.shape[0]):
        left = quotas[stretch].copy()
        for i in range(ids.shape[1]):
            expert = ids[stretch, i]
            if expert >= 0 and left[expert] > 0:
                left[expert] -= 1
                out[stretch, i] = expert
            else:
                out[stretch, i] = -1


@compiled
def drop_second(draws: Array, weights: Array, ids: Array, out: Array) -> None:
    """`weights`, `ids` and `out` are [tokens, 2]."""
    for token in range(draws.size):
        out[token, 0] = ids[token, 0]
        out[token, 1] = np.int8(-1) if weights[token, 1] + weights[token, 1] < draws[token] else ids[token, 1]
