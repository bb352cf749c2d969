"""Matrix products through cuBLAS. CuPy copies whatever that cannot stride over."""

import numpy as np

from shardwise.kernels import scalar
from shardwise.kernels.cuda.elementwise import apply
from shardwise.kernels.jit import Array
from shardwise.kernels.shapes import contiguous


def multiply(x: Array, y: Array, bias: Array | None, out: Array) -> None:
    np.matmul(x.astype(out.dtype, copy=False), y.astype(out.dtype, copy=False), out)
    if bias is not None:
        apply(scalar.add, out, out, contiguous(bias))
