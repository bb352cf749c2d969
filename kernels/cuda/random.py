"""Drawing rows of random numbers, given the global index at which each starts."""

from functools import cache

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.runtime.jit import Array, Function


@cache
def loop(draw: Function) -> Function:
    @CudaKernel
    def draws(key: Array, row_starts: Array, digits: int, out: Array) -> None:
        for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            row, k = i // out.shape[1], i % out.shape[1]
            out[row, k] = draw(key[0], key[1], np.uint64(row_starts[row] + k), digits, out.dtype.type)

    return lambda key, row_starts, digits, out: draws.each(out.size, key, row_starts, digits, out)
