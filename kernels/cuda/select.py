"""The best entries of each row: a block finds the best of those that are left, `k` times over."""

from numba import cuda

from shardwise.kernels.cuda.blocks import across_block
from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.math.scalar import beats
from shardwise.kernels.runtime.jit import Array, inlined

MOST_SELECTED = 8  # beyond that, the rows are sorted


def best_indices(x: Array, largest: bool, indices: Array) -> None:
    _best_indices.by_row(*x.shape, x, largest, indices)


@inlined
def _better(i: int, j: int, line: Array, largest: bool) -> int:
    """-1 is no entry."""
    return i if j < 0 or (i >= 0 and beats(line, i, j, largest)) else j


_block_best = across_block(_better)


@CudaKernel
def _best_indices(x: Array, largest: bool, indices: Array) -> None:
    shared = cuda.shared.array(0, indices.dtype)
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        line, last = x[row], -1
        for place in range(indices.shape[1]):
            best = -1
            for k in range(cuda.threadIdx.x, line.size, cuda.blockDim.x):
                if last < 0 or beats(line, last, k, largest):
                    best = _better(best, k, line, largest)
            last = _block_best(best, shared, line, largest)
            if cuda.threadIdx.x == 0:
                indices[row, place] = last
