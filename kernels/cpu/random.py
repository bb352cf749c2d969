"""Drawing rows of random numbers, given the global index at which each starts."""

from functools import cache

import numpy as np

from shardwise.kernels.runtime.jit import Array, Function, compiled


@cache
def loop(draw: Function) -> Function:
    def draws(key: Array, row_starts: Array, digits: int, out: Array) -> None:
        for i in range(out.shape[0]):
            for k in range(out.shape[1]):
                out[i, k] = draw(key[0], key[1], np.uint64(row_starts[i] + k), digits, out.dtype.type)

    return compiled(draws)
