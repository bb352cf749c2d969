"""Softmax and its relatives, with a block for each row."""

from typing import Any

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.blocks import line_dot, shift_and_sum
from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.math.transcendental import flushed_exp, log
from shardwise.kernels.runtime.jit import Array


def softmax_rows(x: Array, out: Array) -> None:
    _softmax.by_row(*x.shape, x, out)


def log_softmax_rows(x: Array, out: Array) -> None:
    _log_softmax.by_row(*x.shape, x, out)


def softmax_grad_rows(grad: Array, probabilities: Array, scale: Any, out: Array) -> None:
    _softmax_grad.by_row(*out.shape, grad, probabilities, scale, out)


def token_losses(logits: Array, labels: Array, weight: Array, ignored: int, losses: Array) -> None:
    _token_losses.by_row(*logits.shape, logits, labels, weight, int(ignored), losses)


def subtract_labels(grad: Array, labels: Array, weight: Array, ignored: int, probabilities: Array) -> None:
    _subtract_labels.each(probabilities.size, grad, labels, weight, int(ignored), probabilities)


def exponentiate(logits: Array, largest: Array, totals: Array, sums: Array) -> None:
    shift = np.maximum(largest, logits.max(axis=1))
    logits -= shift[:, None]
    np.exp(logits, logits)
    shrink = np.exp(largest - shift)
    largest[...], totals[...] = shift, totals * shrink + logits.sum(axis=1)
    sums *= shrink[:, None]


@CudaKernel
def _softmax(x: Array, out: Array) -> None:
    shared = cuda.shared.array(0, out.dtype)
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        shift, total = shift_and_sum(x[row], shared)
        for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            out[row, k] = flushed_exp(x[row, k] - shift) / total


@CudaKernel
def _log_softmax(x: Array, out: Array) -> None:
    shared = cuda.shared.array(0, out.dtype)
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        shift, total = shift_and_sum(x[row], shared)
        log_sum = log(total)
        for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            out[row, k] = x[row, k] - shift - log_sum


@CudaKernel
def _softmax_grad(grad: Array, probabilities: Array, scale: Any, out: Array) -> None:
    shared = cuda.shared.array(0, out.dtype)
    for row in range(cuda.blockIdx.x, out.shape[0], cuda.gridDim.x):
        expected = line_dot(grad[row], probabilities[row], shared)
        for k in range(cuda.threadIdx.x, out.shape[1], cuda.blockDim.x):
            out[row, k] = scale * probabilities[row, k] * (grad[row, k] - expected)


@CudaKernel
def _token_losses(logits: Array, labels: Array, weight: Array, ignored: int, losses: Array) -> None:
    shared = cuda.shared.array(0, losses.dtype)
    for row in range(cuda.blockIdx.x, labels.size, cuda.gridDim.x):
        shift, total = shift_and_sum(logits[row], shared)
        if cuda.threadIdx.x == 0:
            losses[row] = 0
            if labels[row] != ignored:
                losses[row] = weight[labels[row]] * (log(total) - (logits[row, labels[row]] - shift))


@CudaKernel
def _subtract_labels(grad: Array, labels: Array, weight: Array, ignored: int, out: Array) -> None:
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        row, k = i // out.shape[1], i % out.shape[1]
        if labels[row] == ignored:
            out[row, k] = 0
        else:
            out[row, k] = (out[row, k] - out.dtype.type(k == labels[row])) * (grad[row] * weight[labels[row]])
