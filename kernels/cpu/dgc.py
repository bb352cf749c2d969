"""Deep Gradient Compression (Lin et al., ICLR 2018) on flat float32 arrays."""

import numpy as np

from shardwise.kernels.jit import Array, compiled
from shardwise.kernels.scalar import sign

_MAGNITUDE = 0x7FFFFFFF
_DIGITS = ((20, 11), (10, 10), (0, 10))  # (shift, width) of each digit of a magnitude's 31 bits, highest first


@compiled
def regularize(grad: Array, param: Array, ranks: float, coeff: float, by_sign: bool) -> None:
    gain, pull = np.float32(ranks), np.float32(coeff)
    for i in range(grad.size):
        grad[i] = gain * grad[i] + pull * (sign(param[i]) if by_sign else param[i]) if coeff else gain * grad[i]


@compiled
def accumulate(u: Array, v: Array, grad: Array, momentum: float, nesterov: bool) -> None:
    """Momentum correction: the velocity, and not the gradient, is what piles up in `v`. It leaves `grad` zero."""
    m = np.float32(momentum)
    for i in range(grad.size):
        g = grad[i]
        velocity = u[i] = m * (u[i] + g) if nesterov else m * u[i] + g
        v[i] = v[i] + velocity + g if nesterov else v[i] + velocity
        grad[i] = 0


def take_largest(u: Array, v: Array, k: int) -> tuple[Array, Array]:
    """The ascending indices and the values of the `k` largest magnitudes of `v`, which are zeroed in `u` and `v`.

    Magnitudes order as their bits do, with NaN on top, so a radix select finds the k-th in three passes on any input.
    """
    bits, threshold, ties = v.view(np.int32), 0, k
    for shift, width in _DIGITS:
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
        head = (bits[i] & _MAGNITUDE) >> shift
        if head >> width == prefix:
            counts[np.uint64(head & (counts.size - 1))] += 1


@compiled
def _take(u: Array, v: Array, bits: Array, threshold: int, ties: int, indices: Array, values: Array) -> None:
    """All above `threshold`, and the first `ties` that equal it."""
    taken = 0
    for i in range(bits.size):
        magnitude = bits[i] & _MAGNITUDE
        if magnitude > threshold or (magnitude == threshold and ties > 0):
            ties -= magnitude == threshold
            indices[taken], values[taken] = i, v[i]
            u[i] = v[i] = 0
            taken += 1
