"""Filling one box of a global array with random numbers that depend only on each element's global index."""

import numpy as np

from shardwise.kernels import philox
from shardwise.kernels.jit import Array, Function, compiled


def _filler(draw: Function) -> Function:
    def draws(key: Array, row_starts: Array, digits: int, out: Array) -> None:
        for i in range(out.shape[0]):
            for k in range(out.shape[1]):
                out[i, k] = draw(key[0], key[1], np.uint64(row_starts[i] + k), digits)

    loop = compiled(draws, draw.__name__)

    def fill(key: Array, start: tuple[int, ...], global_shape: tuple[int, ...], digits: int, out: Array) -> None:
        """`key` is (seed, stream), and `out` is the box at `start`. The result has `digits` binary digits."""
        row_starts = np.zeros(1, np.int64)
        lengths = (*out.shape[:-1], 1)
        for first, length, whole in zip(start, lengths, global_shape, strict=False):
            row_starts = (row_starts[:, None] * whole + np.arange(first, first + length)).ravel()
        if out.size:
            loop(key, row_starts, digits, out.reshape(row_starts.size, -1))

    return fill


uniform = _filler(philox.uniform)
normal = _filler(philox.normal)
