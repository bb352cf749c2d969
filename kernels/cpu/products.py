"""Matrix products. Transposed and sliced operands are read where they lie, without a copy.

With AVX2, BLAS and `gemm` are equally near the processor's peak, and BLAS needs no compiling. With AVX-512 the
arithmetic is so fast that what BLAS spends on copying shows, so `gemm` takes the products that fit in the caches.
"""

import numpy as np

from shardwise.kernels.cpu import gemm
from shardwise.kernels.cpu.vectors import VECTOR_BYTES
from shardwise.kernels.runtime.jit import Array, compiled, strided
from shardwise.kernels.runtime.shapes import contiguous, rows
from shardwise.kernels.runtime.threads import thread_count

PREFERS_OWN_GEMM = VECTOR_BYTES == 64
_FEWEST_PRODUCTS = 2**18  # below this, the call costs more than it saves
_LARGEST_OPERAND = 2**20


def matmul(x: Array, y: Array, out: Array) -> None:
    if x.ndim > 2 and y.ndim == 2:
        x, out = rows(x), rows(out)  # one large product is faster than many small ones
    _multiply(x, y, None, out)


def linear(x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    _multiply(rows(x), weight, bias, rows(out))


def _multiply(x: Array, y: Array, bias: Array | None, out: Array) -> None:
    """`x @ y + bias`, with NumPy's rules for vectors and batches."""
    x, y = _usable(x, out), _usable(y, out)
    if PREFERS_OWN_GEMM and _suits_own_gemm(x, y, out):
        start = np.zeros(out.shape[1], out.dtype) if bias is None else np.ascontiguousarray(bias, out.dtype)
        _own_gemm(x, y, start[None], out)
        return
    with np.errstate(all="ignore"):  # a warning would come from only the ranks that hold the value
        np.matmul(x, y, out)
    if bias is not None:
        _add_to_rows(out, contiguous(bias))


def _usable(operand: Array, out: Array) -> Array:
    usable = operand.flags.forc or (operand.itemsize in operand.strides[-2:] and min(operand.strides[-2:]) > 0)
    return operand if usable and operand.dtype is out.dtype else np.ascontiguousarray(operand, out.dtype)


def _suits_own_gemm(x: Array, y: Array, out: Array) -> bool:
    fits = x.ndim == y.ndim == 2 and x.size <= _LARGEST_OPERAND and x.size * y.shape[1] >= _FEWEST_PRODUCTS
    return fits and out.dtype == np.float32 and y.itemsize in y.strides and thread_count() == 1


def _gemm(x: Array, y: Array, start: Array, out: Array) -> None:
    gemm.multiply(x, y, start, out, gemm.packing_buffer(out))


_own_gemm = strided(_gemm, reads=3)


@compiled
def _add_to_rows(out: Array, bias: Array) -> None:
    for i in range(out.shape[0]):
        for k in range(out.shape[1]):
            out[i, k] += bias[k]
