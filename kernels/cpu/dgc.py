"""The selection of Deep Gradient Compression, on flat float32 arrays."""

import numpy as np

from shardwise.kernels.math.radix import DIGITS, MAGNITUDE
from shardwise.kernels.runtime.jit import Array, compiled


def take_largest(u: Array, v: Array, k: int) -> tuple[Array, Array]:
    """The ascending indices and the values of the `k` largest magnitudes of `v`, which are zeroed in `u` and `v`."""
    bits, threshold, ties = v.view(np.int32), 0, k
    for shift, width in DIGITS:
        counts = np.zeros(1 << width, np.int64)
        _count_digits(bits, threshold >> (shift + width), shift, width, counts)
        from_the_top = counts[::-1].cumsum()
        place = int(np.searchsorted(from_the_top, ties))
        ties -= int(from_the_top[place - 1]) if place else 0
        threshold |= (counts.size - 1 - place) << shift
    indices, values = np.empty(k, np.int32), np.empty(k, np.float32)
    _take(u, v, bits, threshold, ties, indices, values)
    return indices, values


@compiled
def _count_digits(bits: Array, prefix: int, shift: int, width: int, counts: Array) -> None:
    for i in range(bits.size):
        head = (bits[i] & MAGNITUDE) >> shift
        if head >> width == prefix:
            counts[np.uint64(head & (counts.size - 1))] += 1


@compiled
def _take(u: Array, v: Array, bits: Array, threshold: int, ties: int, indices: Array, values: Array) -> None:
    """All above `threshold`, and the first `ties` that equal it."""
    taken = 0
    for i in range(bits.size):
        magnitude = bits[i] & MAGNITUDE
        if magnitude > threshold or (magnitude == threshold and ties > 0):
            ties -= magnitude == threshold
            indices[taken], values[taken] = i, v[i]
            u[i] = v[i] = 0
            taken += 1
