"""Matrix products through cuBLAS. CuPy copies whatever that cannot stride over."""

import numpy as np

from shardwise.kernels.cuda.elementwise import apply
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import contiguous


def multiply(x: Array, y: Array, bias: Array | None, out: Array) -> None:
    np.matmul(x.astype(out.dtype, copy=False), y.astype(out.dtype, copy=False), out)
    if bias is not None:
        apply(scalar.add, out, out, contiguous(bias))
