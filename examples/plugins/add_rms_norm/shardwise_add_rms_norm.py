"""The start of a pre-norm transformer block in one pass over memory: add the residual, then normalise."""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

import shardwise as sw
from shardwise import Factors, Meta, Tensor
from shardwise.kernels import Array, CudaKernel, block_sum, compiled, rows, summing, threaded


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


@add_rms_norm.cost
def _(x: Meta, weight: Meta, residual: Meta | None, eps: float, normed: Meta, total: Meta) -> int:
    return x.size * (4 if residual is None else 5)


@add_rms_norm.kernel("cpu", dtypes=sw.FLOATS)
def _(x: Array, weight: Array, residual: Array | None, eps: float, normed: Array, total: Array) -> None:
    forward(rows(x), weight, None if residual is None else rows(residual), eps, rows(normed), rows(total))


@threaded("x", "residual", "normed", "total", weight=2)
@compiled
def forward(x: Array, weight: Array, residual: Array | None, eps: float, normed: Array, total: Array) -> None:
    width, real = weight.size, x.dtype.type
    for row in range(len(x)):
        for k in range(width):
            total[row, k] = x[row, k] if residual is None else x[row, k] + residual[row, k]
        scale = real(1 / np.sqrt(sum_of_squares(total, row) / width + eps))
        for k in range(width):
            normed[row, k] = total[row, k] * scale * weight[k]


@summing
def sum_of_squares(x: Array, row: int) -> float:
    squares = x.dtype.type(0)
    for k in range(x.shape[1]):
        squares += x[row, k] * x[row, k]
    return squares


@add_rms_norm.kernel("cuda", dtypes=sw.FLOATS)
def _(x: Array, weight: Array, residual: Array | None, eps: float, normed: Array, total: Array) -> None:
    arrays = [rows(array) for array in (x, x if residual is None else residual, normed, total)]
    forward_on_gpu.by_row(*arrays[0].shape, *arrays, weight, residual is not None, x.dtype.type(eps))


@CudaKernel
def forward_on_gpu(
    x: Array, residual: Array, normed: Array, total: Array, weight: Array, adds: bool, eps: float
) -> None:
    shared, real = cuda.shared.array(0, x.dtype), x.dtype.type
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        squares = real(0)
        for k in range(cuda.threadIdx.x, weight.size, cuda.blockDim.x):
            value = total[row, k] = x[row, k] + residual[row, k] if adds else x[row, k]
            squares += value * value
        scale = real(1) / math.sqrt(block_sum(squares, shared) / real(weight.size) + eps)
        for k in range(cuda.threadIdx.x, weight.size, cuda.blockDim.x):
            normed[row, k] = total[row, k] * scale * weight[k]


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


_add_rms_norm_grad.cost(lambda grad_normed, grad_total, total, weight, eps, total_grad, weight_grad: 13 * total.size)


@_add_rms_norm_grad.kernel("cpu", dtypes=sw.FLOATS)
def _(
    grad_normed: Array,
    grad_total: Array,
    total: Array,
    weight: Array,
    eps: float,
    total_grad: Array,
    weight_grad: Array,
) -> None:
    backward(rows(grad_normed), rows(grad_total), rows(total), weight, eps, rows(total_grad), weight_grad)


@compiled  # but not threaded, since every row adds to `weight_grad`
def backward(
    grad: Array, direct: Array, total: Array, weight: Array, eps: float, out: Array, weight_grad: Array
) -> None:
    width, real = weight.size, total.dtype.type
    weight_grad[:] = 0
    for row in range(len(total)):
        scale = real(1 / np.sqrt(sum_of_squares(total, row) / width + eps))
        shrink = real(weighted_dot(grad, total, weight, row) * scale**3 / width)
        for k in range(width):
            out[row, k] = direct[row, k] + grad[row, k] * weight[k] * scale - total[row, k] * shrink
        for k in range(width):
            weight_grad[k] += grad[row, k] * total[row, k] * scale


@summing
def weighted_dot(x: Array, y: Array, weight: Array, row: int) -> float:
    dot = x.dtype.type(0)
    for k in range(weight.size):
        dot += x[row, k] * weight[k] * y[row, k]
    return dot


@_add_rms_norm_grad.kernel("cuda", dtypes=sw.FLOATS)
def _(
    grad_normed: Array,
    grad_total: Array,
    total: Array,
    weight: Array,
    eps: float,
    total_grad: Array,
    weight_grad: Array,
) -> None:
    # Atomic additions would round differently from run to run, so each row's terms are kept, and summed after.
    terms = np.empty_like(rows(total))
    arrays = [rows(array) for array in (grad_normed, grad_total, total, total_grad)]
    backward_on_gpu.by_row(*terms.shape, *arrays, terms, weight, total.dtype.type(eps))
    weight_grad[...] = terms.sum(0)


@CudaKernel
def backward_on_gpu(
    grad: Array, direct: Array, total: Array, out: Array, terms: Array, weight: Array, eps: float
) -> None:
    shared, real = cuda.shared.array(0, total.dtype), total.dtype.type
    for row in range(cuda.blockIdx.x, total.shape[0], cuda.gridDim.x):
        squares = along = real(0)
        for k in range(cuda.threadIdx.x, weight.size, cuda.blockDim.x):
            squares += total[row, k] * total[row, k]
            along += grad[row, k] * weight[k] * total[row, k]
        scale = real(1) / math.sqrt(block_sum(squares, shared) / real(weight.size) + eps)
        shrink = block_sum(along, shared) * scale * scale * scale / real(weight.size)
        for k in range(cuda.threadIdx.x, weight.size, cuda.blockDim.x):
            out[row, k] = direct[row, k] + grad[row, k] * weight[k] * scale - total[row, k] * shrink
            terms[row, k] = grad[row, k] * total[row, k] * scale


@add_rms_norm.grad
def _(grad: tuple[Tensor, Tensor], total: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    total_grad, weight_grad = _add_rms_norm_grad(*grad, total, weight, eps)
    return total_grad, weight_grad, total_grad


@sw.hookimpl
def register_ops() -> list[object]:
    return [add_rms_norm, _add_rms_norm_grad]
