"""Layer and RMS normalisation, with a block for each row."""

from typing import Any

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.blocks import block_sum
from shardwise.kernels.cuda.jit import CudaKernel, cooperative
from shardwise.kernels.cuda.reduce import fold
from shardwise.kernels.math import libm, scalar
from shardwise.kernels.runtime.jit import Array


def normalize(x: Array, weight: Array, bias: Array, eps: Any, centered: bool, out: Array) -> None:
    _normalize.by_row(*x.shape, x, weight, bias, eps, centered, out)


def input_grad(grad: Array, x: Array, weight: Array, eps: Any, centered: bool, out: Array) -> None:
    _input_grad.by_row(*x.shape, grad, x, weight, eps, centered, out)


def vector_grads(grad: Array, x: Array, eps: Any, centered: bool, weight_grad: Array, bias_grad: Array) -> None:
    weight_terms = np.empty(x.shape, x.dtype, like=x)
    _weight_terms.by_row(*x.shape, grad, x, eps, centered, weight_terms)
    for terms, total in ((weight_terms, weight_grad), (grad, bias_grad)):
        fold(scalar.add, total.dtype.type(0), terms.ravel(), len(x), total.size, total)


@cooperative
def _statistics(line: Array, eps: Any, centered: bool, shared: Array) -> tuple[Any, Any]:
    """The mean, or 0 unless `centered`, and 1 / the root mean square of the distances from that."""
    real = line.dtype.type
    mean = total = squares = real(0)
    if centered:
        for k in range(cuda.threadIdx.x, line.size, cuda.blockDim.x):
            total += line[k]
        mean = block_sum(total, shared) / real(line.size)
    for k in range(cuda.threadIdx.x, line.size, cuda.blockDim.x):
        squares += scalar.square(line[k] - mean)
    return mean, real(1) / libm.sqrt(block_sum(squares, shared) / real(line.size) + eps)


@CudaKernel
def _normalize(x: Array, weight: Array, bias: Array, eps: Any, centered: bool, out: Array) -> None:
    shared = cuda.shared.array(0, out.dtype)
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        mean, scale = _statistics(x[row], eps, centered, shared)
        for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            out[row, k] = (x[row, k] - mean) * scale * weight[k] + bias[k]


@CudaKernel
def _input_grad(grad: Array, x: Array, weight: Array, eps: Any, centered: bool, out: Array) -> None:
    shared, width = cuda.shared.array(0, out.dtype), x.dtype.type(x.shape[1])
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        mean, scale = _statistics(x[row], eps, centered, shared)
        level = slope = x.dtype.type(0)
        for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            term = grad[row, k] * weight[k]
            level += term if centered else x.dtype.type(0)
            slope += term * (x[row, k] - mean) * scale
        level, slope = block_sum(level, shared) / width, block_sum(slope, shared) / width
        for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            out[row, k] = scale * (grad[row, k] * weight[k] - level - (x[row, k] - mean) * scale * slope)


@CudaKernel
def _weight_terms(grad: Array, x: Array, eps: Any, centered: bool, out: Array) -> None:
    shared = cuda.shared.array(0, out.dtype)
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        mean, scale = _statistics(x[row], eps, centered, shared)
        for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            out[row, k] = grad[row, k] * (x[row, k] - mean) * scale
