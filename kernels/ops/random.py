"""Filling one box of a global array with random numbers that depend only on each element's global index."""

import numpy as np

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array, Function


def fill(
    draw: Function, key: Array, start: tuple[int, ...], global_shape: tuple[int, ...], digits: int, out: Array
) -> None:
    """`key` is (seed, stream), and `out` is the box at `start`. The result has `digits` binary digits."""
    row_starts = np.zeros(1, np.int64, like=out)
    for first, length, whole in zip(start, (*out.shape[:-1], 1), global_shape, strict=False):
        row_starts = (row_starts[:, None] * whole + np.arange(first, first + length, like=out)).ravel()
    if out.size:
        backend(out).random.loop(draw)(key, row_starts, digits, out.reshape(row_starts.size, -1))
