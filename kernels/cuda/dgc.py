"""The selection of Deep Gradient Compression, on flat float32 arrays. The threshold never leaves the device."""

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.math.radix import DIGITS, MAGNITUDE
from shardwise.kernels.runtime.jit import Array

_TIE = 1 << 32  # one running sum counts the ties in its high half, and those above the threshold in its low half


def take_largest(u: Array, v: Array, k: int) -> tuple[Array, Array]:
    """The ascending indices and the values of the `k` largest magnitudes of `v`, which are zeroed in `u` and `v`."""
    bits, found = v.view(np.int32), np.zeros(2, np.int64, like=v)  # the threshold so far, and how many are above it
    for shift, width in DIGITS:
        counts, before, found = np.zeros(1 << width, np.int64, like=v), found, np.empty(2, np.int64, like=v)
        _count_digits.each(bits.size, bits, before, shift, width, counts)
        _choose_digit.each(counts.size, counts, np.cumsum(counts), k, shift, before, found)
    marks = np.empty(bits.size, np.int64, like=v)
    _mark.each(bits.size, bits, found, marks)
    indices, values = np.empty(k, np.int32, like=v), np.empty(k, np.float32, like=v)
    _take.each(bits.size, u, v, marks, np.cumsum(marks), found, indices, values)
    return indices, values


@CudaKernel
def _count_digits(bits: Array, found: Array, shift: int, width: int, counts: Array) -> None:
    """`counts` starts from the highest digit."""
    for i in range(cuda.grid(1), bits.size, cuda.gridsize(1)):
        head = np.int64(bits[i] & MAGNITUDE) >> shift
        if head >> width == found[0] >> (shift + width):
            cuda.atomic.add(counts, counts.size - 1 - (head & (counts.size - 1)), 1)


@CudaKernel
def _choose_digit(counts: Array, from_the_top: Array, k: int, shift: int, before: Array, found: Array) -> None:
    for i in range(cuda.grid(1), counts.size, cuda.gridsize(1)):
        above = before[1] + from_the_top[i] - counts[i]
        if above < k <= above + counts[i]:
            found[0], found[1] = before[0] | (counts.size - 1 - i) << shift, above


@CudaKernel
def _mark(bits: Array, found: Array, marks: Array) -> None:
    for i in range(cuda.grid(1), bits.size, cuda.gridsize(1)):
        magnitude = bits[i] & MAGNITUDE
        marks[i] = 1 if magnitude > found[0] else _TIE if magnitude == found[0] else 0


@CudaKernel
def _take(u: Array, v: Array, marks: Array, so_far: Array, found: Array, indices: Array, values: Array) -> None:
    for i in range(cuda.grid(1), v.size, cuda.gridsize(1)):
        earlier, wanted_ties = so_far[i] - marks[i], indices.size - found[1]
        if marks[i] == 1 or (marks[i] == _TIE and earlier // _TIE < wanted_ties):
            place = earlier % _TIE + min(earlier // _TIE, wanted_ties)
            indices[place], values[place] = i, v[i]
            u[i] = v[i] = 0
