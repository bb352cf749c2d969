"""Applying a scalar function of one to three operands, with NumPy's broadcasting."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import cuda

from shardwise.kernels.cuda import ufuncs
from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, Function, inlined
from shardwise.kernels.runtime.shapes import contiguous, filled, spread


def apply(function: Function, out: Array, *operands: Array) -> None:
    """It computes in the dtype of `out`; or if that is bool, in the operands' common one."""
    dtype = np.result_type(*(x.dtype for x in operands)) if out.dtype.kind == "b" else out.dtype
    if function in (np.floor, np.ceil, np.trunc) and dtype.kind != "f":
        out[...] = operands[0]
        return
    forms = ufuncs.INTEGER_FORMS if dtype.kind != "f" and function in ufuncs.INTEGER_FORMS else ufuncs.SCALAR_FORMS
    _launch(forms.get(function, function), out, *(x.astype(dtype, copy=False) for x in operands))


def compare(function: Function, out: Array, x: Array, y: Array) -> None:
    if {x.dtype.kind, y.dtype.kind} != {"i", "u"} or np.result_type(x.dtype, y.dtype).kind != "f":
        apply(function, out, x, y)
        return
    # No integer holds both int64 and uint64, but a negative number is below all that are unsigned.
    signed, if_negative = (x, function(-1, 0)) if x.dtype.kind == "i" else (y, function(0, -1))
    negative = np.empty(signed.shape, bool, like=out)
    apply(scalar.less, negative, signed, np.zeros((), signed.dtype, like=out))
    apply(function, out, x.astype(np.uint64), y.astype(np.uint64))
    where(negative, filled((), if_negative, bool, out), out, out)


def where(condition: Array, x: Array, y: Array, out: Array) -> None:
    chosen = (operand.astype(out.dtype, copy=False) for operand in (x, y))
    _launch(scalar.select, out, condition.astype(bool, copy=False), *chosen)


def clip(x: Array, min: Array | None, max: Array | None, out: Array) -> None:
    for bound, limit in ((min, scalar.maximum), (max, scalar.minimum)):
        if bound is not None:
            apply(limit, out, x, bound)
            x = out
    if x is not out:
        out[...] = x


def rounded(x: Array, decimals: int, out: Array) -> None:
    """As NumPy does it: scale, round to an integer, and scale back; integers go through float64."""
    if x.dtype.kind != "f" and decimals >= 0:
        out[...] = x
        return
    dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)
    with np.errstate(all="ignore"):
        factor = filled((), np.float64(10) ** abs(decimals), dtype, out)
    _launch(ufuncs.round_fraction if decimals >= 0 else ufuncs.round_multiple, out, x.astype(dtype, copy=False), factor)


def _launch(function: Function, out: Array, *operands: Array) -> None:
    arguments: list[Any] = []
    for operand in operands if out.size else ():
        repeats = _repeats(operand.shape, out.shape)
        arguments += [contiguous(operand if repeats else spread(operand, out.shape)).ravel(), repeats or 1]
    _kernel(function, len(operands)).each(out.size, *arguments, out.ravel())


@lru_cache(maxsize=1024)
def _repeats(shape: tuple[int, ...], target: tuple[int, ...]) -> int | None:
    """How often each element is repeated in a row; or None, unless it broadcasts only at the ends."""
    padded = (1,) * (len(target) - len(shape)) + shape
    own = [dim for dim, length in enumerate(padded) if length > 1] or [len(target)]
    inner = slice(own[0], own[-1] + 1)
    return math.prod(target[inner.stop :]) if padded[inner] == target[inner] else None


@inlined
def _at(x: Array, repeats: int, i: int, size: int) -> Any:
    return x[i if x.size == size else 0 if x.size == 1 else i // repeats % x.size]


@cache
def _kernel(function: Function, arity: int) -> CudaKernel:
    def of_one(x: Array, x_repeats: int, out: Array) -> None:
        for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            out[i] = function(x[i])

    def of_two(x: Array, x_repeats: int, y: Array, y_repeats: int, out: Array) -> None:
        for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            out[i] = function(_at(x, x_repeats, i, out.size), _at(y, y_repeats, i, out.size))

    def of_three(x: Array, x_repeats: int, y: Array, y_repeats: int, z: Array, z_repeats: int, out: Array) -> None:
        for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            a, b = _at(x, x_repeats, i, out.size), _at(y, y_repeats, i, out.size)
            out[i] = function(a, b, _at(z, z_repeats, i, out.size))

    loops: list[Function] = [of_one, of_two, of_three]
    return CudaKernel(loops[arity - 1])
