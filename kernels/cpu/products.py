"""Matrix products through NumPy's BLAS. Transposed and sliced operands reach it as they are, without a copy."""

import numpy as np

from shardwise.kernels.jit import Array, compiled


def for_blas(operand: Array, out: Array) -> Array:
    usable = operand.flags.forc or (operand.itemsize in operand.strides[-2:] and min(operand.strides[-2:]) > 0)
    return operand if usable and operand.dtype is out.dtype else np.ascontiguousarray(operand, out.dtype)


@compiled
def add_to_rows(out: Array, bias: Array) -> None:
    for i in range(out.shape[0]):
        for k in range(out.shape[1]):
            out[i, k] += bias[k]
