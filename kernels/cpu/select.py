"""The best entries of each line, in O(n log k). NaN beats every number, and ties go to the lower index."""

import numpy as np

from shardwise.kernels.cpu.gather import take_lines
from shardwise.kernels.cpu.shapes import rows_along, writing_rows_along
from shardwise.kernels.jit import Array, compiled, inlined


def best_indices(x: Array, axis: int, largest: bool, indices: Array) -> None:
    """Fill `indices`, best first; its length along `axis` is k."""
    with writing_rows_along(indices, axis) as result:
        _best_indices(rows_along(x, axis), largest, result)


def top_k(x: Array, axis: int, values: Array, indices: Array) -> None:
    best_indices(x, axis, True, indices)
    take_lines(x, indices, axis, values)


def sort(x: Array, axis: int, descending: bool, values: Array, indices: Array) -> None:
    """Stable in either direction: a descending order is that of the reversed line, reversed."""
    if descending:
        indices[...] = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        indices[...] = np.argsort(x, axis, kind="stable")
    values[...] = np.take_along_axis(x, indices, axis)


@inlined
def _beats(line: Array, i: int, j: int, largest: bool) -> bool:
    a, b = line[i], line[j]
    if a == b or (a != a and b != b):
        return i < j
    return a != a or (a > b if largest else a < b)


@inlined
def _sink(line: Array, heap: Array, size: int, slot: int, entry: int, largest: bool) -> None:
    """Put `entry` at or below `slot`, in a heap whose root is its worst entry."""
    while 2 * slot + 1 < size:
        child = 2 * slot + 1
        if child + 1 < size and _beats(line, heap[child], heap[child + 1], largest):
            child += 1
        if _beats(line, heap[child], entry, largest):
            break
        heap[slot], slot = heap[child], child
    heap[slot] = entry


@compiled
def _best_indices(x: Array, largest: bool, indices: Array) -> None:
    k = indices.shape[1]
    for row in range(x.shape[0] if k else 0):
        line, heap = x[row], indices[row]
        for entry in range(k - 1, -1, -1):
            _sink(line, heap, k, entry, entry, largest)
        for entry in range(k, line.size):
            if _beats(line, entry, heap[0], largest):
                _sink(line, heap, k, np.int64(0), entry, largest)
        for size in range(k - 1, 0, -1):
            entry, heap[size] = heap[size], heap[0]
            _sink(line, heap, size, np.int64(0), entry, largest)
