"""Arithmetic, rounding and casts."""

from typing import Any

import numpy as np

from shardwise.core import (
    FLOATS,
    HALVES,
    Factors,
    Meta,
    Tensor,
    arithmetic_dtype,
    as_dtype,
    is_float,
    is_grad_enabled,
    op,
    ops,
    tiling_of,
    widening,
)
from shardwise.kernels import Array, cpu, elementwise
from shardwise.kernels.cpu import halves
from shardwise.kernels.math import scalar, slopes
from shardwise.kernels.ops.elementwise import convert
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Function
from shardwise.kernels.runtime.shapes import bits
from shardwise.plugins.basic.fusing import fused_gradient
from shardwise.plugins.basic.logic import where
from shardwise.plugins.basic.pointwise import POSITIVE, binary, unary
from shardwise.plugins.halves import widens_on_cpu

_OVER_POSITIVE = [((4, 1, 3), POSITIVE)]


def _is_one_of(y: Array, *numbers: float) -> bool:
    return backend(y) is cpu and y.size == 1 and y.item() in numbers


def _power_kernel(function: Function) -> Function:
    raise_to, squared = elementwise(function), elementwise(scalar.square)

    def kernel(x: Array, y: Array, out: Array) -> None:
        if out.dtype.kind in "biu" and y.size and y.min() < 0:
            raise ValueError("an integer has no negative power; convert the base to a float dtype")
        if backend(out) is not cpu or out.dtype.kind in "biu":
            raise_to(x, y, out)
        elif _is_one_of(y, 2):
            squared(x.reshape(out.shape), out)
        elif is_float(x.dtype) and is_float(y.dtype) and not _is_one_of(y, -1, 0, 0.5, 1):  # NumPy has shortcuts
            cpu.elementwise.apply(np.power, out, x, y)
        else:
            cpu.elementwise.with_numpy(lambda x, y, out: np.power(x, y, out=out, dtype=out.dtype), out, x, y)

    return kernel


def _power_grad_kernel(function: Function) -> Function:
    of_square, of_any = elementwise(slopes.square_grad), elementwise(function)
    return lambda grad, x, y, out: of_square(grad, x, out) if _is_one_of(y, 2) else of_any(grad, x, y, out)


add = binary(np.add, scalar.add, linear="x y")
subtract = binary(np.subtract, scalar.subtract, linear="x y")
multiply = binary(np.multiply, scalar.multiply, linear="x | y")
divide = binary(np.divide, scalar.divide, linear="x", samples=_OVER_POSITIVE)
floor_divide = binary(np.floor_divide, samples=_OVER_POSITIVE)
remainder = binary(np.remainder, samples=_OVER_POSITIVE)
power = binary(np.power, scalar.power, kernel=_power_kernel, samples=[(POSITIVE, (3,)), ((5, 3), 2), ((5, 3), 3)])
maximum = binary(np.maximum, scalar.maximum)
minimum = binary(np.minimum, scalar.minimum)

negative = unary(np.negative, scalar.negative, linear="x")
absolute = unary(np.absolute, scalar.absolute, name="abs")
square = unary(np.square, scalar.square)
sign = unary(np.sign, scalar.sign)
_steps = [unary(like) for like in (np.floor, np.ceil, np.trunc)]


@op(spmd=Factors("... -> ..."), samples=[((5, 3),), ((5, 3), 1)])
def round(x: Meta, decimals: int = 0) -> Meta:
    """To that many decimal places; halves go to the even neighbour."""
    if x.dtype.kind == "b":
        raise TypeError("booleans cannot be rounded; convert with astype()")
    return x


widens_on_cpu(round)(lambda x, decimals, out: backend(x).elementwise.rounded(x, decimals, out))

add.grad(lambda grad: (grad, grad))
subtract.grad(lambda grad: grad, of="x")
subtract.grad(lambda grad: -grad, of="y")
_scaling_grad = fused_gradient(slopes.scaling_grad)
multiply.grad(lambda grad, y: _times(grad, y), of="x")
multiply.grad(lambda grad, x: _times(grad, x), of="y")
divide.grad(lambda grad, y: grad / y, of="x")
_divisor_grad = fused_gradient(slopes.divisor_grad)
divide.grad(_divisor_grad, of="y")
floor_divide.grad(lambda: (None, None))
remainder.grad(lambda grad: grad, of="x")
remainder.grad(widening(lambda grad, x, y: -grad * (x // y)), of="y")
# At y = 0 and at x = 0 the formulas would multiply zero by infinity, where the slope is just zero.
_power_grad = fused_gradient(
    slopes.power_grad, lambda grad, x, y: grad * (y * x ** where(y == 0, y, y - 1)), _power_grad_kernel
)
power.grad(_power_grad, of="x")
power.grad(widening(lambda grad, x, out: grad * out * ops.log(where(x == 0, 1, x).astype(out.dtype))), of="y")
maximum.grad(lambda grad, x, y: _to_winner(grad, x > y, x == y))
minimum.grad(lambda grad, x, y: _to_winner(grad, x < y, x == y))
negative.grad(lambda grad: -grad)
absolute.grad(lambda grad, x: grad * sign(x))
square.grad(lambda grad, x: grad * (2 * x))
for _flat in (sign, round, *_steps):
    _flat.grad(lambda: None)


def _times(grad: Tensor, factor: Tensor) -> Tensor:
    """A Python number is saved in float32, and would make a 16-bit gradient take a pass in that dtype."""
    is_number = grad.dtype in HALVES and factor.dtype == FLOATS[0] and not tiling_of(grad).layout.partial
    return _scaling_grad(grad, factor) if is_number and not is_grad_enabled() else grad * factor


def _to_winner(grad: Tensor, x_wins: Tensor, tie: Tensor) -> tuple[Tensor, Tensor]:
    shared = where(tie, grad / 2, grad)
    return where(x_wins | tie, shared, 0), where(x_wins, 0, shared)


@op(spmd=Factors("... -> ...", linear="x"), samples=[((5, 3), np.float64), ((5, 3), np.int32)])
def astype(x: Meta, dtype: Any) -> Meta:
    """The values, converted to `dtype`."""
    return Meta(x.shape, as_dtype(dtype))


@astype.view
def _(x: Array, dtype: Any) -> Array:
    if type(x) is np.ndarray and halves.has_halves(x):
        return halves.converted(x, as_dtype(dtype))
    with np.errstate(all="ignore"):  # a warning would come from only the ranks that hold the value
        return x.astype(as_dtype(dtype), copy=False)


@astype.kernel("cpu cuda", dtypes=FLOATS[:1], strided=True, returns=True, override=True)
def _(x: Array, dtype: Any) -> Array:
    # The engine rounds to 16 bits, unless these are the terms of a partial sum.
    if (unrounded := arithmetic_dtype(as_dtype(dtype))) == x.dtype:
        return x
    with np.errstate(all="ignore"):
        return x.astype(unrounded)


@op(spmd=Factors("... -> ..."), samples=[((5, 3), np.float64)])
def _convert(x: Meta, dtype: Any) -> Meta:
    """`astype`, but always a copy. The engine borrows its CPU kernel, to widen and round for other kernels."""
    return Meta(x.shape, as_dtype(dtype))


widens_on_cpu(_convert, dtypes=FLOATS, strided=True)(lambda x, dtype, out: convert(x, out))
astype.grad(lambda grad: grad)
_convert.grad(lambda grad: grad)


@op(spmd=Factors("..., -> ..."), constant="x fill_value", samples=[((5, 3), 2.5)])
def full_like(x: Meta, fill_value: Meta) -> Meta:
    """`fill_value` everywhere, with the shape, dtype and layout of `x`."""
    if fill_value.ndim:
        raise ValueError("fill_value must be a single number")
    return x


@widens_on_cpu(full_like, strided=True)
def _(x: Array, fill_value: Array, out: Array) -> None:
    if halves.has_halves(out):  # NumPy would fill with bfloat16 one element at a time
        out, fill_value = bits(out), bits(halves.converted(fill_value, out.dtype))
    out[...] = fill_value[()]


OPS = [
    *(add, subtract, multiply, divide, floor_divide, remainder, power, maximum, minimum),
    *(negative, absolute, square, sign, round, *_steps, astype, full_like, _convert),
    *(_power_grad.op, _scaling_grad.op, _divisor_grad.op),
]
