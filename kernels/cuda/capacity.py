"""Counting choices of experts, and dropping those beyond a capacity. Ids are int64, a row for each stretch of them."""

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.jit import Kernel
from shardwise.kernels.runtime.jit import Array


def count(ids: Array, counts: Array) -> Array:
    strays = np.zeros(1, np.int64, like=ids)
    counts.fill(0)
    _count.each(ids.size, ids, counts, strays)
    return strays


def limit(counts: Array, capacity: Array, quotas: Array) -> None:
    if counts.size:
        _limit.each(counts.size, counts, np.cumsum(counts, 0), capacity, quotas)


def prune(ids: Array, quotas: Array, out: Array) -> None:
    if ids.size:
        _prune.each(ids.size, ids, np.argsort(ids, 1, kind="stable"), quotas, out)


def drop_second(draws: Array, weights: Array, ids: Array, out: Array) -> None:
    _drop_second.each(out.size, draws, weights, ids, out)


@Kernel
def _count(ids: Array, counts: Array, strays: Array) -> None:
    for i in range(cuda.grid(1), ids.size, cuda.gridsize(1)):
        stretch = i // ids.shape[1]
        expert = ids[stretch, i % ids.shape[1]]
        if 0 <= expert < counts.shape[1]:
            cuda.atomic.add(counts, (stretch, expert), 1)
        elif expert != -1:
            cuda.atomic.add(strays, 0, 1)


@Kernel
def _limit(counts: Array, so_far: Array, capacity: Array, quotas: Array) -> None:
    for i in range(cuda.grid(1), counts.size, cuda.gridsize(1)):
        place = i // capacity.size, i % capacity.size
        quotas[place] = max(min(counts[place], capacity[place[1]] - (so_far[place] - counts[place])), 0)


@Kernel
def _prune(ids: Array, order: Array, quotas: Array, out: Array) -> None:
    """In sorted order, a choice is within its quota unless the one that many places before it is of its expert too."""
    for i in range(cuda.grid(1), ids.size, cuda.gridsize(1)):
        stretch, j = i // ids.shape[1], i % ids.shape[1]
        expert = ids[stretch, order[stretch, j]]
        earlier = j - quotas[stretch, expert] if expert >= 0 else j
        out[stretch, order[stretch, j]] = (
            -1 if earlier >= 0 and ids[stretch, order[stretch, earlier]] == expert else expert
        )


@Kernel
def _drop_second(draws: Array, weights: Array, ids: Array, out: Array) -> None:
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        token, choice = i // 2, i % 2
        is_weak = choice == 1 and weights[token, 1] + weights[token, 1] < draws[token]
        out[token, choice] = np.int8(-1) if is_weak else ids[token, choice]
