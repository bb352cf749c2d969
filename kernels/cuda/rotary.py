"""Rotary embeddings, with a thread for each pair. Pair k is the features `k * step` and `k * step + gap`."""

from typing import Any

from numba import cuda

from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.runtime.jit import Array


def rotate(x: Array, table: Array, out: Array, interleaved: bool, sign: Any) -> None:
    step, gap = (2, 1) if interleaved else (1, x.shape[-1] // 2)
    _rotate.each(x.size // 2, x, table, out, step, gap, sign)


@CudaKernel
def _rotate(x: Array, table: Array, out: Array, step: int, gap: int, sign: Any) -> None:
    heads, tokens, pairs, real = x.shape[1], x.shape[2], x.shape[3] // 2, x.dtype.type
    for n in range(cuda.grid(1), x.size // 2, cuda.gridsize(1)):
        batch, head, token = n // (pairs * tokens * heads), n // (pairs * tokens) % heads, n // pairs % tokens
        line, turned, k = x[batch, head, token], out[batch, head, token], n % pairs
        row = table[batch % table.shape[0], head % table.shape[1], token % table.shape[2]]
        cos, sin, a, b = real(row[k]), sign * real(row[pairs + k]), line[k * step], line[k * step + gap]
        turned[k * step], turned[k * step + gap] = a * cos - b * sin, a * sin + b * cos
