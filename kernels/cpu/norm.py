"""Layer normalisation of rows. Backward recomputes the statistics, as the row is in cache anyway."""

import math
from typing import Any

import numpy as np

from shardwise.kernels.cpu.lines import line_dot, line_sum
from shardwise.kernels.runtime.jit import Array, compiled, inlined
from shardwise.kernels.runtime.threads import threaded

_ROWS_PER_FLUSH = 64


@inlined
def _center(line: Array, eps: Any, centered: Array) -> Any:
    """Fill `centered`, and return 1 / its standard deviation."""
    width = line.dtype.type(line.size)
    mean = line_sum(line) / width
    for k in range(line.size):
        centered[k] = line[k] - mean
    return line.dtype.type(1) / math.sqrt(line_dot(centered, centered) / width + eps)


@threaded("x", "out", weight=2)
@compiled
def layer_norm(x: Array, weight: Array, bias: Array, eps: Any, out: Array) -> None:
    for i in range(x.shape[0]):
        line = out[i]
        scale = _center(x[i], eps, line)
        for k in range(line.size):
            line[k] = line[k] * scale * weight[k] + bias[k]


def layer_norm_grad(
    grad: Array, x: Array, weight: Array, eps: Any, x_grad: Array, weight_grad: Array, bias_grad: Array
) -> None:
    sums = np.zeros((2, weight.size))
    _layer_norm_grad(grad, x, weight, eps, np.zeros((4, weight.size), x.dtype), x_grad, sums)
    weight_grad[...], bias_grad[...] = sums


@compiled
def _layer_norm_grad(grad: Array, x: Array, weight: Array, eps: Any, scratch: Array, out: Array, sums: Array) -> None:
    count, width = x.shape
    normed, weighted, weight_sum, bias_sum = scratch[0], scratch[1], scratch[2], scratch[3]
    for i in range(count):
        scale = _center(x[i], eps, normed)
        for k in range(width):
            normed[k] *= scale
            weighted[k] = grad[i, k] * weight[k]
        for k in range(width):
            weight_sum[k] += grad[i, k] * normed[k]
            bias_sum[k] += grad[i, k]
        mean = line_sum(weighted) / x.dtype.type(width)
        slope = line_dot(weighted, normed) / x.dtype.type(width)
        for k in range(width):
            out[i, k] = scale * (weighted[k] - mean - normed[k] * slope)
        # Short sums in the working dtype, long ones in float64.
        if (i + 1) % _ROWS_PER_FLUSH == 0 or i + 1 == count:
            for k in range(width):
                sums[0, k] += weight_sum[k]
                sums[1, k] += bias_sum[k]
                weight_sum[k] = bias_sum[k] = 0
