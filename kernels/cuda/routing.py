"""Moving rows to their slots, and mixing those that come back."""

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.blocks import block_sum, line_dot
from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array


def slots_of(ids: Array, counts: Array) -> Array:
    slots = np.empty(ids.shape, np.int64, like=ids)
    if ids.size:
        order = np.argsort(ids.ravel(), kind="stable")  # the dropped ones come first
        _assign_slots.each(ids.size, order, ids.size - int(counts.sum()), slots.ravel())
    return slots


def to_slots(x: Array, slots: Array, out: Array) -> None:
    _to_slots.each(slots.size * out.shape[1], x, slots, out)


def sum_slots(sorted_rows: Array, slots: Array, out: Array) -> None:
    _sum_slots.each(out.size, sorted_rows, slots, out)


def weighted_sum(x: Array, weights: Array, out: Array) -> None:
    _weighted_sum.each(out.size, x, weights, out)


def weighted_sum_grad(grad: Array, x: Array, weights: Array, x_grad: Array, weights_grad: Array) -> None:
    _weighted_sum_grad.by_row(*x.shape, grad, x, weights, x_grad, weights_grad)


def weighted_swiglu(gate: Array, up: Array, weights: Array, out: Array) -> None:
    _weighted_swiglu.each(out.size, gate, up, weights, out)


def weighted_swiglu_grad(
    grad: Array, gate: Array, up: Array, weights: Array, gate_grad: Array, up_grad: Array, weights_grad: Array
) -> None:
    _weighted_swiglu_grad.by_row(*grad.shape, grad, gate, up, weights, gate_grad, up_grad, weights_grad)


@CudaKernel
def _assign_slots(order: Array, dropped: int, slots: Array) -> None:
    for i in range(cuda.grid(1), order.size, cuda.gridsize(1)):
        slots[order[i]] = max(i - dropped, -1)


@CudaKernel
def _to_slots(x: Array, slots: Array, out: Array) -> None:
    choices, width = slots.shape[1], out.shape[1]
    for i in range(cuda.grid(1), slots.size * width, cuda.gridsize(1)):
        token, choice, k = i // width // choices, i // width % choices, i % width
        if slots[token, choice] >= 0:
            out[slots[token, choice], k] = x[token, min(choice, x.shape[1] - 1), k]


@CudaKernel
def _sum_slots(sorted_rows: Array, slots: Array, out: Array) -> None:
    width = out.shape[1]
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        token, k, total = i // width, i % width, out.dtype.type(0)
        for choice in range(slots.shape[1]):
            if slots[token, choice] >= 0:
                total += sorted_rows[slots[token, choice], k]
        out[token, k] = total


@CudaKernel
def _weighted_sum(x: Array, weights: Array, out: Array) -> None:
    choices, width = weights.shape[1], out.shape[1]
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        token, k, total = i // width, i % width, out.dtype.type(0)
        for choice in range(choices):
            total += weights[token, choice] * x[token * choices + choice, k]
        out[token, k] = total


@CudaKernel
def _weighted_sum_grad(grad: Array, x: Array, weights: Array, x_grad: Array, weights_grad: Array) -> None:
    shared = cuda.shared.array(0, weights_grad.dtype)
    for row in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        token, choice = row // weights.shape[1], row % weights.shape[1]
        along = line_dot(grad[token], x[row], shared)
        if cuda.threadIdx.x == 0:
            weights_grad[token, choice] = along
        for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            x_grad[row, k] = weights[token, choice] * grad[token, k]


@CudaKernel
def _weighted_swiglu(gate: Array, up: Array, weights: Array, out: Array) -> None:
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        row, k = i // out.shape[1], i % out.shape[1]
        out[row, k] = scalar.swiglu(gate[row, k], up[row, k]) * weights[row, 0]


@CudaKernel
def _weighted_swiglu_grad(
    grad: Array, gate: Array, up: Array, weights: Array, gate_grad: Array, up_grad: Array, weights_grad: Array
) -> None:
    shared = cuda.shared.array(0, weights_grad.dtype)
    for row in range(cuda.blockIdx.x, grad.shape[0], cuda.gridDim.x):
        weight, along = weights[row, 0], shared.dtype.type(0)
        for k in range(cuda.threadIdx.x, grad.shape[1], cuda.blockDim.x):
            unweighted = scalar.swiglu(gate[row, k], grad[row, k])
            gate_grad[row, k] = scalar.swiglu_gate_grad(grad[row, k] * weight, gate[row, k], up[row, k])
            up_grad[row, k] = unweighted * weight
            along += unweighted * up[row, k]
        along = block_sum(along, shared)
        if cuda.threadIdx.x == 0:
            weights_grad[row, 0] = along
