"""Ops that work element by element, with NumPy's broadcasting and promotion."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.core import Factors, Meta, Op, Tensor, as_dtype, op
from shardwise.kernels import scalar, transcendental
from shardwise.kernels.cpu import elementwise
from shardwise.kernels.jit import Array, Function

_POSITIVE = np.linspace(0.3, 2.5, 15).reshape(5, 3)
_PAIRS = [((5, 3), (5, 3)), ((4, 1, 3), (5, 1)), ((5, 3), ()), ((), (4,))]


def _result_dtype(like: np.ufunc, *operands: Meta) -> np.dtype[Any]:
    dtype = like.resolve_dtypes((*(operand.dtype for operand in operands), None))[-1]
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _broadcast(*operands: Meta) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise ValueError("the shapes do not broadcast: from the right, lengths must be equal or 1") from None


def _unary(name: str, like: np.ufunc, function: Function, linear: str = "", sample: Any = (5, 3)) -> Op:
    """An op whose dtypes are those of the ufunc `like`."""

    def infer(x: Meta) -> Meta:
        return Meta(x.shape, _result_dtype(like, x))

    infer.__name__ = infer.__qualname__ = name
    declared = op(spmd=Factors("... -> ...", linear=linear), samples=[(sample,)])(infer)
    declared.kernel("cpu")(elementwise.unary(function))
    return declared


def _binary(like: np.ufunc, kernel: Function, linear: str = "", samples: Sequence[Any] = _PAIRS) -> Op:
    """An op with the name and dtypes of the ufunc `like`."""

    def infer(x: Meta, y: Meta) -> Meta:
        return Meta(_broadcast(x, y), _result_dtype(like, x, y))

    infer.__name__ = infer.__qualname__ = like.__name__
    declared = op(spmd=Factors("..., ... -> ...", linear=linear), samples=samples)(infer)
    declared.kernel("cpu")(kernel)
    return declared


@op(
    spmd=Factors("..., ..., ... -> ...", linear="x y"),
    constant="condition",
    samples=[(_POSITIVE > 1, (5, 3), (3,)), (_POSITIVE > 1, 0.5, (4, 1, 1))],
)
def where(condition: Meta, x: Meta, y: Meta) -> Meta:
    """`x` where `condition` holds, and `y` elsewhere."""
    return Meta(_broadcast(condition, x, y), np.result_type(x.dtype, y.dtype))


where.kernel("cpu")(elementwise.where)
where.grad(lambda grad, condition: where(condition, grad, 0), of="x")
where.grad(lambda grad, condition: where(condition, 0, grad), of="y")


_raise_to = elementwise.binary(scalar.power)


def _power_kernel(x: Array, y: Array, out: Array) -> None:
    if out.dtype.kind != "f" and (y < 0).any():
        raise ValueError("an integer has no negative power; convert the base to a float dtype")
    _raise_to(x, y, out)


add = _binary(np.add, elementwise.binary(scalar.add), linear="x y")
subtract = _binary(np.subtract, elementwise.binary(scalar.subtract), linear="x y")
multiply = _binary(np.multiply, elementwise.binary(scalar.multiply), linear="x | y")
divide = _binary(np.divide, elementwise.binary(scalar.divide), linear="x", samples=[((4, 1, 3), _POSITIVE)])
power = _binary(np.power, _power_kernel, samples=[(_POSITIVE, (3,)), ((5, 3), 2), ((5, 3), 3)])
maximum = _binary(np.maximum, elementwise.binary(scalar.maximum))
minimum = _binary(np.minimum, elementwise.binary(scalar.minimum))
_comparisons = [
    _binary(getattr(np, function.__name__), elementwise.binary(function, compares=True))
    for function in (
        scalar.equal,
        scalar.not_equal,
        scalar.less,
        scalar.less_equal,
        scalar.greater,
        scalar.greater_equal,
    )
]

negative = _unary("negative", np.negative, scalar.negative, linear="x")
absolute = _unary("abs", np.absolute, scalar.absolute)
sign = _unary("sign", np.sign, scalar.sign)
square = _unary("square", np.square, scalar.square)
sqrt = _unary("sqrt", np.sqrt, scalar.sqrt, sample=_POSITIVE)
exp = _unary("exp", np.exp, transcendental.exp)
log = _unary("log", np.log, transcendental.log, sample=_POSITIVE)
tanh = _unary("tanh", np.tanh, transcendental.tanh)
sigmoid = _unary("sigmoid", np.tanh, scalar.sigmoid)

add.grad(lambda grad: (grad, grad))
subtract.grad(lambda grad: grad, of="x")
subtract.grad(lambda grad: -grad, of="y")
multiply.grad(lambda grad, y: grad * y, of="x")
multiply.grad(lambda grad, x: grad * x, of="y")
divide.grad(lambda grad, y: grad / y, of="x")
divide.grad(lambda grad, y, out: -(grad * out) / y, of="y")
# At y = 0 and at x = 0 the formulas would multiply zero by infinity, where the slope is just zero.
power.grad(lambda grad, x, y: grad * (y * x ** where(y == 0, y, y - 1)), of="x")
power.grad(lambda grad, x, out: grad * out * log(where(x == 0, 1, x).astype(out.dtype)), of="y")
maximum.grad(lambda grad, x, y: _to_winner(grad, x > y, x == y))
minimum.grad(lambda grad, x, y: _to_winner(grad, x < y, x == y))
negative.grad(lambda grad: -grad)
absolute.grad(lambda grad, x: grad * sign(x))
sign.grad(lambda: None)
square.grad(lambda grad, x: grad * (2 * x))
sqrt.grad(lambda grad, out: grad / (2 * out))
exp.grad(lambda grad, out: grad * out)
log.grad(lambda grad, x: grad / x)
tanh.grad(lambda grad, out: grad * (1 - out * out))
sigmoid.grad(lambda grad, out: grad * (out * (1 - out)))


def _to_winner(grad: Tensor, x_wins: Tensor, tie: Tensor) -> tuple[Tensor, Tensor]:
    shared = where(tie, grad / 2, grad)
    return where(x_wins + tie, shared, 0), where(x_wins, 0, shared)


@op(spmd=Factors("... -> ...", linear="x"), samples=[((5, 3), np.float64), ((5, 3), np.int32)])
def astype(x: Meta, dtype: Any) -> Meta:
    """The values, converted to `dtype`."""
    return Meta(x.shape, as_dtype(dtype))


astype.view(lambda x, dtype: x.astype(as_dtype(dtype), copy=False))
astype.grad(lambda grad: grad)


@op(spmd=Factors("..., -> ..."), constant="like value", samples=[((5, 3), 2.5)])
def full_like(like: Meta, value: Meta) -> Meta:
    """`value` everywhere, with the shape, dtype and layout of `like`."""
    if value.ndim:
        raise ValueError("value must be a single number")
    return like


full_like.kernel("cpu", strided=True)(lambda like, value, out: out.fill(value[()]))

OPS = [
    *(add, subtract, multiply, divide, power, maximum, minimum, *_comparisons),
    *(negative, absolute, sign, square, sqrt, exp, log, tanh, sigmoid, where, astype, full_like),
]
