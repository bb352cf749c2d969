"""The loops of optimizer updates, over flat arrays."""

import math
from functools import cache
from typing import Any

from shardwise.kernels.cpu import halves
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, Function, compiled
from shardwise.kernels.runtime.threads import threaded


@cache
def loop(formula: Function) -> Function:
    @threaded("param", "grad", "state", weight=2)
    @compiled
    def each(param: Array, grad: Array, state: Any, numbers: Any) -> None:
        for i in range(param.size):
            formula(i, param, grad, state, numbers)

    return each


def scale(x: Array, factor: Array, bias: Array, bias_after_scale: bool, out: Array) -> None:
    numbers = out.dtype.type(factor.item()), out.dtype.type(bias.item())
    _scale(x.astype(out.dtype, copy=False).ravel(), *numbers, bias_after_scale, out.ravel())


@compiled
def _scale(x: Array, factor: Any, bias: Any, after: bool, out: Array) -> None:
    for i in range(x.size):
        out[i] = scalar.scale_then_shift(x[i], factor, bias) if after else scalar.shift_then_scale(x[i], factor, bias)


def multiply_and_check(x: Array, factor: Any, overflowed: Array) -> None:
    """It is the stored results that must be finite, which for 16-bit floats are rounded."""
    _checking(x.dtype)(halves.as_bits(x), factor, overflowed)


@cache
def _checking(dtype: Any) -> Function:
    read, write = halves.reader(dtype), halves.writer(dtype)

    def multiply_each(x: Array, factor: Any, overflowed: Array) -> None:
        finite = True
        for i in range(x.size):
            x[i] = result = write(read(x[i]) * factor)
            finite &= abs(read(result)) < math.inf
        overflowed[0] |= not finite

    return compiled(multiply_each)
