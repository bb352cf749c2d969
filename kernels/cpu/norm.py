"""Layer and RMS normalisation of rows. Backward recomputes the statistics, as the row is in cache anyway."""

import math
from typing import Any

import numpy as np

from shardwise.kernels.cpu.halves import blocks, has_halves, widened
from shardwise.kernels.cpu.lines import line_dot, line_sum
from shardwise.kernels.runtime.jit import Array, compiled, inlined
from shardwise.kernels.runtime.threads import threaded

_ROWS_PER_FLUSH = 64


@inlined
def _center(line: Array, eps: Any, centered: bool, out: Array) -> Any:
    """Fill `out` with the line, less its mean if `centered`, and return 1 / the root mean square of that."""
    width = line.dtype.type(line.size)
    mean = line_sum(line) / width if centered else line.dtype.type(0)
    for k in range(line.size):
        out[k] = line[k] - mean
    return line.dtype.type(1) / math.sqrt(line_dot(out, out) / width + eps)


@threaded("x", "out", weight=2)
@compiled
def normalize(x: Array, weight: Array, bias: Array, eps: Any, centered: bool, out: Array) -> None:
    for i in range(x.shape[0]):
        line = out[i]
        scale = _center(x[i], eps, centered, line)
        for k in range(line.size):
            line[k] = line[k] * scale * weight[k] + bias[k]


@threaded("grad", "x", "out", weight=4)
@compiled
def input_grad(grad: Array, x: Array, weight: Array, eps: Any, centered: bool, out: Array) -> None:
    (count, width), real = x.shape, x.dtype.type
    normed, weighted = np.empty(width, x.dtype), np.empty(width, x.dtype)
    for i in range(count):
        scale = _center(x[i], eps, centered, normed)
        for k in range(width):
            normed[k] *= scale
            weighted[k] = grad[i, k] * weight[k]
        mean = line_sum(weighted) / real(width) if centered else real(0)
        slope = line_dot(weighted, normed) / real(width)
        for k in range(width):
            out[i, k] = scale * (weighted[k] - mean - normed[k] * slope)


def vector_grads(grad: Array, x: Array, eps: Any, centered: bool, weight_grad: Array, bias_grad: Array) -> None:
    sums, scratch = np.zeros((2, x.shape[1])), np.zeros((3, x.shape[1]), weight_grad.dtype)
    for block in blocks(x) if has_halves(grad, x) else [slice(None)]:
        _vector_grads(widened(grad[block]), widened(x[block]), eps, centered, scratch, sums)
    weight_grad[...], bias_grad[...] = sums


@compiled
def _vector_grads(grad: Array, x: Array, eps: Any, centered: bool, scratch: Array, sums: Array) -> None:
    count, width = x.shape
    line, weight_sum, bias_sum = scratch[0], scratch[1], scratch[2]
    for i in range(count):
        scale = _center(x[i], eps, centered, line)
        for k in range(width):
            weight_sum[k] += grad[i, k] * (line[k] * scale)
            bias_sum[k] += grad[i, k]
        # Short sums in the working dtype, long ones in float64.
        if (i + 1) % _ROWS_PER_FLUSH == 0 or i + 1 == count:
            for k in range(width):
                sums[0, k] += weight_sum[k]
                sums[1, k] += bias_sum[k]
                weight_sum[k] = bias_sum[k] = 0
