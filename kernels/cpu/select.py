"""The best entries of each row, in O(n log k), and its order."""

import numpy as np

from shardwise.kernels.cpu.lines import ordered
from shardwise.kernels.math.scalar import beats
from shardwise.kernels.runtime.jit import Array, compiled, inlined

MOST_SELECTED = 2**62  # a heap never loses to a sort


@inlined
def _sink(line: Array, heap: Array, size: int, slot: int, entry: int, largest: bool) -> None:
    """Put `entry` at or below `slot`, in a heap whose root is its worst entry."""
    while 2 * slot + 1 < size:
        child = 2 * slot + 1
        if child + 1 < size and beats(line, heap[child], heap[child + 1], largest):
            child += 1
        if beats(line, heap[child], entry, largest):
            break
        heap[slot], slot = heap[child], child
    heap[slot] = entry


@compiled
def best_indices(x: Array, largest: bool, indices: Array) -> None:
    k = indices.shape[1]
    for row in range(x.shape[0] if k else 0):
        line, heap = x[row], indices[row]
        for entry in range(k - 1, -1, -1):
            _sink(line, heap, k, entry, entry, largest)
        for entry in range(k, line.size):
            if beats(line, entry, heap[0], largest):
                _sink(line, heap, k, np.int64(0), entry, largest)
        for size in range(k - 1, 0, -1):
            entry, heap[size] = heap[size], heap[0]
            _sink(line, heap, size, np.int64(0), entry, largest)


def order(x: Array, descending: bool, indices: Array) -> None:
    """Stable, for rows of float32. Each value goes above its index in one integer, for NumPy's vectorised sort."""
    _keys(x, -np.int32(descending), indices)
    indices.sort()
    indices &= 0xFFFFFFFF


@compiled
def _keys(x: Array, flip: int, out: Array) -> None:
    for i in range(x.shape[0]):
        for k in range(x.shape[1]):
            value = np.float32(x[i, k] + np.float32(0))  # so that the two zeros tie
            key = 0x7FFFFFFF if value != value else ordered(value.view(np.int32))
            out[i, k] = (key ^ flip) << 32 | k
