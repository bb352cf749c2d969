"""The start of a pre-norm transformer block in one pass over memory: add the residual, then normalise."""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import cuda
from numpy import ndarray

import shardwise as sw
from shardwise import Factors, Meta, Tensor

# Reordering lets the sums vectorise. No flag that assumes finite values is set, so NaN still propagates.
jit = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")

# On a GPU a block takes a row at a time. numba's simulator is slow with many threads.
THREADS, MAX_BLOCKS = (4, 2) if numba.config.ENABLE_CUDASIM else (128, 4096)
HALVINGS = tuple(THREADS >> step for step in range(1, THREADS.bit_length()))


class Normed(NamedTuple):
    normed: Meta
    total: Meta


@sw.op(
    spmd=Factors("... c, c, ... c -> ... c, ... c", whole="c"),
    samples=[((2, 5, 4), (4,), (2, 5, 4)), ((5, 4), (4,))],
)
def add_rms_norm(x: Meta, weight: Meta, residual: Meta | None = None, eps: float = 1e-6) -> Normed:
    """`total = x + residual`, and its rows at unit root mean square, times `weight`."""
    if not x.ndim or weight != Meta(x.shape[-1:], x.dtype) or residual not in (None, x):
        raise ValueError("x and residual must be [..., width] and weight [width], all of one dtype")
    return Normed(x, x)


@add_rms_norm.kernel("cpu", dtypes=sw.FLOATS)
@jit
def _(x: ndarray, weight: ndarray, residual: ndarray | None, eps: float, normed: ndarray, total: ndarray) -> None:
    width, real = weight.size, x.dtype.type
    for start in range(0, x.size, max(width, 1)):
        given, row, out = x.ravel()[start:], total.ravel()[start:], normed.ravel()[start:]
        for k in range(width):
            row[k] = given[k]
        if residual is not None:
            added = residual.ravel()[start:]
            for k in range(width):
                row[k] += added[k]
        squares = real(0)
        for k in range(width):
            squares += row[k] * row[k]
        scale = real(1 / np.sqrt(squares / width + eps))
        for k in range(width):
            out[k] = row[k] * scale * weight[k]


@add_rms_norm.kernel("cuda", dtypes=sw.FLOATS)
def _(x: ndarray, weight: ndarray, residual: ndarray | None, eps: float, normed: ndarray, total: ndarray) -> None:
    added = x if residual is None else residual
    by_row(forward_on_gpu, [x, added, normed, total], weight, residual is not None, x.dtype.type(eps))


def by_row(kernel: Any, arrays: list[ndarray], weight: ndarray, *numbers: object) -> None:
    """Launch on CuPy's arrays, with two numbers of shared memory for each thread."""
    if arrays[0].size:
        rows = [array.reshape(-1, weight.size) for array in arrays]
        kernel[min(len(rows[0]), MAX_BLOCKS), THREADS, 0, 2 * THREADS * weight.itemsize](*rows, weight, *numbers)


@cuda.jit
def forward_on_gpu(
    x: ndarray, residual: ndarray, normed: ndarray, total: ndarray, weight: ndarray, adds: bool, eps: float
) -> None:
    shared, thread, real = cuda.shared.array(0, x.dtype), cuda.threadIdx.x, x.dtype.type
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        shared[thread] = 0
        for k in range(thread, weight.size, THREADS):
            value = total[row, k] = x[row, k] + residual[row, k] if adds else x[row, k]
            shared[thread] += value * value
        for half in HALVINGS:
            cuda.syncthreads()
            if thread < half:
                shared[thread] += shared[thread + half]
        cuda.syncthreads()
        scale = real(1) / math.sqrt(shared[0] / real(weight.size) + eps)
        for k in range(thread, weight.size, THREADS):
            normed[row, k] = total[row, k] * scale * weight[k]
        cuda.syncthreads()  # all have read the sum, before the next row overwrites it


class Gradients(NamedTuple):
    total_grad: Meta
    weight_grad: Meta


# Each rank adds up the weight's gradient over its own rows, so splitting them leaves that output Partial.
@sw.op(
    spmd=Factors("... c, ... c, ... c, c -> ... c, c", summed="...", whole="c"),
    samples=[((2, 5, 4), (2, 5, 4), (2, 5, 4), (4,), 1e-6)],
)
def _add_rms_norm_grad(grad_normed: Meta, grad_total: Meta, total: Meta, weight: Meta, eps: float) -> Gradients:
    """Infer-meta needs no body, since an output named `<x>_grad` is like `x`."""


@_add_rms_norm_grad.kernel("cpu", dtypes=sw.FLOATS)
@jit
def _(
    grad_normed: ndarray,
    grad_total: ndarray,
    total: ndarray,
    weight: ndarray,
    eps: float,
    total_grad: ndarray,
    weight_grad: ndarray,
) -> None:
    width, real = weight.size, total.dtype.type
    weight_grad[:] = 0
    for start in range(0, total.size, max(width, 1)):
        grad, direct = grad_normed.ravel()[start:], grad_total.ravel()[start:]
        row, out = total.ravel()[start:], total_grad.ravel()[start:]
        squares = along = real(0)
        for k in range(width):
            squares += row[k] * row[k]
            along += grad[k] * weight[k] * row[k]
        scale = real(1 / np.sqrt(squares / width + eps))
        shrink = real(along * scale**3 / width)
        for k in range(width):
            out[k] = direct[k] + grad[k] * weight[k] * scale - row[k] * shrink
        for k in range(width):
            weight_grad[k] += grad[k] * row[k] * scale


@_add_rms_norm_grad.kernel("cuda", dtypes=sw.FLOATS)
def _(
    grad_normed: ndarray,
    grad_total: ndarray,
    total: ndarray,
    weight: ndarray,
    eps: float,
    total_grad: ndarray,
    weight_grad: ndarray,
) -> None:
    # Atomic additions would round differently from run to run, so each row's terms are kept, and summed after.
    terms = np.empty_like(total)
    by_row(backward_on_gpu, [grad_normed, grad_total, total, total_grad, terms], weight, total.dtype.type(eps))
    weight_grad[...] = terms.sum(tuple(range(total.ndim - 1)))


@cuda.jit
def backward_on_gpu(
    grad: ndarray, direct: ndarray, total: ndarray, out: ndarray, terms: ndarray, weight: ndarray, eps: float
) -> None:
    shared, thread, real = cuda.shared.array(0, total.dtype), cuda.threadIdx.x, total.dtype.type
    for row in range(cuda.blockIdx.x, total.shape[0], cuda.gridDim.x):
        shared[thread] = shared[THREADS + thread] = 0
        for k in range(thread, weight.size, THREADS):
            shared[thread] += total[row, k] * total[row, k]
            shared[THREADS + thread] += grad[row, k] * weight[k] * total[row, k]
        for half in HALVINGS:
            cuda.syncthreads()
            if thread < half:
                shared[thread] += shared[thread + half]
                shared[THREADS + thread] += shared[THREADS + thread + half]
        cuda.syncthreads()
        scale = real(1) / math.sqrt(shared[0] / real(weight.size) + eps)
        shrink = shared[THREADS] * scale * scale * scale / real(weight.size)
        for k in range(thread, weight.size, THREADS):
            out[row, k] = direct[row, k] + grad[row, k] * weight[k] * scale - total[row, k] * shrink
            terms[row, k] = grad[row, k] * total[row, k] * scale
        cuda.syncthreads()


@add_rms_norm.grad
def _(grad: tuple[Tensor, Tensor], total: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    total_grad, weight_grad = _add_rms_norm_grad(*grad, total, weight, eps)
    return total_grad, weight_grad, total_grad


@sw.hookimpl
def register_ops() -> list[object]:
    return [add_rms_norm, _add_rms_norm_grad]
