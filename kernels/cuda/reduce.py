"""Folding the middle dimension of [before, length, after], in chunks and then the chunks' results.

Being a tree, a sum needs no wider dtype to stay accurate.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.blocks import across_block
from shardwise.kernels.cuda.jit import BLOCK, WARP, CudaKernel
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, Function, inlined

_PER_THREAD = max(BLOCK // 8, 2)  # the terms that one thread folds in a pass


@inlined
def _itself(x: Any) -> Any:
    return x


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def fold(
    combine: Function, identity: Any, x: Array, length: int, after: int, out: Array, term: Function = _itself
) -> None:
    """The arrays are flat. `term` is applied to each element first."""
    if out.dtype.kind == "b":
        identity, x, out = np.uint8(identity), x.view(np.uint8), out.view(np.uint8)
    in_lines = after == 1 and length >= WARP
    chunk = _PER_THREAD * (BLOCK if in_lines else 1)
    chunks = max(-(-length // chunk), 1)
    partial = out if chunks == 1 else np.empty(out.size * chunks, out.dtype, like=out)
    lines, columns = _kernels(combine, term)
    if in_lines:
        lines.by_row(partial.size, length, x, length, chunk, chunks, identity, partial)
    else:
        columns.each(partial.size, x, length, after, chunk, chunks, identity, partial)
    if chunks > 1:
        fold(combine, identity, partial, chunks, after, out)


def square_sum(x: Array, out: Array) -> None:
    fold(scalar.add, out.dtype.type(0), x.ravel(), x.size // max(out.size, 1), 1, out, scalar.square)


@cache
def _kernels(combine: Function, term: Function) -> tuple[CudaKernel, CudaKernel]:
    across = across_block(combine)

    def lines(x: Array, length: int, chunk: int, chunks: int, identity: Any, out: Array) -> None:
        shared = cuda.shared.array(0, out.dtype)
        for i in range(cuda.blockIdx.x, out.size, cuda.gridDim.x):
            line, first, value = i // chunks * length, i % chunks * chunk, identity
            for k in range(first + cuda.threadIdx.x, min(first + chunk, length), cuda.blockDim.x):
                value = combine(value, term(out.dtype.type(x[line + k])))
            value = across(value, shared)
            if cuda.threadIdx.x == 0:
                out[i] = value

    def columns(x: Array, length: int, after: int, chunk: int, chunks: int, identity: Any, out: Array) -> None:
        for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            before, first, value = i // after // chunks, i // after % chunks * chunk, identity
            for j in range(first, min(first + chunk, length)):
                value = combine(value, term(out.dtype.type(x[(before * length + j) * after + i % after])))
            out[i] = value

    return CudaKernel(lines), CudaKernel(columns)
