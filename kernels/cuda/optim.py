"""The loops of optimizer updates, over flat arrays."""

import math
from functools import cache
from typing import Any

from numba import cuda

from shardwise.kernels.cuda.elementwise import apply
from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, Function


@cache
def loop(formula: Function) -> Function:
    @CudaKernel
    def each(param: Array, grad: Array, first: Array, second: Array, third: Array, numbers: Any) -> None:
        for i in range(cuda.grid(1), param.size, cuda.gridsize(1)):
            formula(i, param, grad, (first, second, third), numbers)

    # A formula reads only the state that it has, so `param` may stand in for the rest.
    return lambda param, grad, state, numbers: each.each(
        param.size, param, grad, *(*state, param, param, param)[:3], numbers
    )


def scale(x: Array, factor: Array, bias: Array, bias_after_scale: bool, out: Array) -> None:
    formula = scalar.scale_then_shift if bias_after_scale else scalar.shift_then_scale
    apply(formula, out, x, factor.reshape(()), bias.reshape(()))


def multiply_and_check(x: Array, factor: Any, overflowed: Array) -> None:
    _multiply_and_check.each(x.size, x, factor, overflowed)


@CudaKernel
def _multiply_and_check(x: Array, factor: Any, overflowed: Array) -> None:
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        x[i] *= factor
        if not math.isfinite(x[i]):
            overflowed[0] = True
