"""Counting choices of experts, and dropping those beyond a capacity. Ids are int64, a row for each segment of them."""

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.runtime.jit import Array


def count(ids: Array, counts: Array) -> Array:
    invalid = np.zeros(1, np.int64, like=ids)
    counts.fill(0)
    _count.each(ids.size, ids, counts, invalid)
    return invalid


def limit(counts: Array, capacity: Array, allowed: Array) -> None:
    if counts.size:
        _limit.each(counts.size, counts, np.cumsum(counts, 0), capacity, allowed)


def prune(ids: Array, allowed: Array, out: Array) -> None:
    if ids.size:
        _prune.each(ids.size, ids, np.argsort(ids, 1, kind="stable"), allowed, out)


def drop_second(draws: Array, weights: Array, ids: Array, out: Array) -> None:
    _drop_second.each(out.size, draws, weights, ids, out)


@CudaKernel
def _count(ids: Array, counts: Array, invalid: Array) -> None:
    for i in range(cuda.grid(1), ids.size, cuda.gridsize(1)):
        segment = i // ids.shape[1]
        expert = ids[segment, i % ids.shape[1]]
        if 0 <= expert < counts.shape[1]:
            cuda.atomic.add(counts, (segment, expert), 1)
        elif expert != -1:
            cuda.atomic.add(invalid, 0, 1)


@CudaKernel
def _limit(counts: Array, so_far: Array, capacity: Array, allowed: Array) -> None:
    for i in range(cuda.grid(1), counts.size, cuda.gridsize(1)):
        place = i // capacity.size, i % capacity.size
        allowed[place] = max(min(counts[place], capacity[place[1]] - (so_far[place] - counts[place])), 0)


@CudaKernel
def _prune(ids: Array, order: Array, allowed: Array, out: Array) -> None:
    """In sorted order, a choice is kept unless the one that is `allowed` places before it is of its expert too."""
    for i in range(cuda.grid(1), ids.size, cuda.gridsize(1)):
        segment, j = i // ids.shape[1], i % ids.shape[1]
        expert = ids[segment, order[segment, j]]
        earlier = j - allowed[segment, expert] if expert >= 0 else j
        out[segment, order[segment, j]] = (
            -1 if earlier >= 0 and ids[segment, order[segment, earlier]] == expert else expert
        )


@CudaKernel
def _drop_second(draws: Array, weights: Array, ids: Array, out: Array) -> None:
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        token, choice = i // 2, i % 2
        is_weak = choice == 1 and weights[token, 1] + weights[token, 1] < draws[token]
        out[token, choice] = np.int8(-1) if is_weak else ids[token, choice]
