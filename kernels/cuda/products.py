"""Matrix products through cuBLAS. CuPy copies whatever that cannot stride over."""

import itertools

import numpy as np

from shardwise.kernels.cuda.elementwise import apply
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import contiguous, rows


def matmul(x: Array, y: Array, out: Array) -> None:
    if x.ndim > 2 and y.ndim == 2:
        x, out = rows(x), rows(out)  # one large product is faster than many small ones
    np.matmul(x.astype(out.dtype, copy=False), y.astype(out.dtype, copy=False), out)


def linear(x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    out = rows(out)
    matmul(rows(x), weight, out)
    if bias is not None:
        apply(scalar.add, out, out, contiguous(bias))


def grouped_linear(offsets: list[int], x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    for group, (start, stop) in enumerate(itertools.pairwise(offsets)):
        if start < stop:
            linear(x[start:stop], weight[group], None if bias is None else bias[group], out[start:stop])
