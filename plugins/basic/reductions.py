"""Reductions. Splitting a reduced dimension leaves a partial sum, or for max and min costs one all-reduce."""

import math
from typing import Any

import numpy as np

from shardwise.core import (
    FLOATS,
    HALVES,
    Factors,
    Meta,
    Op,
    Tensor,
    arithmetic_dtype,
    composite,
    is_float,
    is_grad_enabled,
    op,
    ops,
    widening,
)
from shardwise.kernels import Array
from shardwise.kernels.ops import reduce
from shardwise.kernels.runtime.jit import Function
from shardwise.plugins.axes import Axis, factor_names, some_axes, term
from shardwise.plugins.halves import widens_on_cpu

_SAMPLES: list[Any] = [((5, 3),), ((5, 3), 0), ((4, 5, 3), -1, True), ((3, 4, 5), (0, 2)), ((),)]
_WITH_ZEROS = np.array([[2.0, 0.0, 3.0], [0.0, 0.0, 4.0], [0.0, 0.0, 0.0]])


def _reduced_shape(shape: tuple[int, ...], axis: Axis, keepdims: bool) -> tuple[int, ...]:
    axes = some_axes(axis, len(shape))
    return tuple(1 if dim in axes else length for dim, length in enumerate(shape) if keepdims or dim not in axes)


def total_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if is_float(dtype) else np.zeros(0, dtype).sum().dtype


def _count(shape: tuple[int, ...], axis: Axis) -> int:
    return math.prod(shape[dim] for dim in some_axes(axis, len(shape)))


def _rule(x: Meta, axis: Axis, keepdims: bool, **options: Any) -> Factors:
    axes, names = some_axes(axis, x.ndim), term(x.ndim)
    kept = ["_" if dim in axes else name for dim, name in enumerate(names) if keepdims or dim not in axes]
    return Factors(([names], [kept]), summed=factor_names(axes), **options)


def _with_kernel(declared: Op, function: Function, **options: Any) -> None:
    @widens_on_cpu(declared, **options)
    def _(x: Array, axis: Axis, keepdims: bool, out: Array) -> None:
        function(x, some_axes(axis, x.ndim), out)


@op(spmd=lambda x, axis, keepdims: _rule(x, axis, keepdims, linear="x"), samples=_SAMPLES)
def sum(x: Meta, axis: Axis = None, keepdims: bool = False) -> Meta:
    """The sum over `axis`, by default over all. Integers and booleans are added in 64 bits."""
    return Meta(_reduced_shape(x.shape, axis, keepdims), total_dtype(x.dtype))


_with_kernel(sum, reduce.total)


@sum.grad
def _(grad: Tensor, x: Meta, axis: Axis) -> Tensor:
    return ops.broadcast_to(grad.reshape(_reduced_shape(x.shape, axis, True)), x.shape)


@op(spmd=lambda x, axis, keepdims: _rule(x, axis, keepdims, linear="x"), samples=_SAMPLES[:3])
def _unrounded_sum(x: Meta, axis: Axis = None, keepdims: bool = False) -> Meta:
    """Of 16-bit floats it is float32, with no float32 copy of them."""
    return Meta(_reduced_shape(x.shape, axis, keepdims), arithmetic_dtype(x.dtype))


@op(spmd=lambda x, axis, keepdims: _rule(x, axis, keepdims), samples=_SAMPLES)
def _sum_of_squares(x: Meta, axis: Axis = None, keepdims: bool = False) -> Meta:
    """Unrounded too."""
    return Meta(_reduced_shape(x.shape, axis, keepdims), arithmetic_dtype(x.dtype))


_with_kernel(_unrounded_sum, reduce.total, dtypes=FLOATS)
_with_kernel(_sum_of_squares, reduce.total_of_squares, dtypes=FLOATS)


@_unrounded_sum.grad
def _(grad: Tensor, x: Meta, axis: Axis) -> Tensor:
    return ops.broadcast_to(grad.astype(x.dtype).reshape(_reduced_shape(x.shape, axis, True)), x.shape)


@_sum_of_squares.grad
def _(grad: Tensor, x: Tensor, axis: Axis) -> Tensor:
    return (2 * grad).reshape(_reduced_shape(x.shape, axis, True)) * x


@op(spmd=lambda x, axis, keepdims: _rule(x, axis, keepdims, combine="prod"), samples=[*_SAMPLES, (_WITH_ZEROS, 1)])
def prod(x: Meta, axis: Axis = None, keepdims: bool = False) -> Meta:
    """The product over `axis`, by default over all. Integers and booleans are multiplied in 64 bits."""
    return Meta(_reduced_shape(x.shape, axis, keepdims), total_dtype(x.dtype))


_with_kernel(prod, reduce.product)


@prod.grad
@widening
def _(grad: Tensor, x: Tensor, axis: Axis) -> Tensor:
    # Each slope is the product of the others. Zeros cannot be divided out, so they are kept apart; and a lone other
    # zero stays a factor, for the sake of the second derivative.
    is_zero, grad = x == 0, grad.reshape(_reduced_shape(x.shape, axis, True))
    rest, count = ops.where(is_zero, 1, x), is_zero.sum(axis, True)
    total = prod(rest, axis, True)
    if not is_grad_enabled():
        return grad * ops.where(is_zero, total * (count == 1), total * (count == 0) / rest)
    zeros, others = ops.where(is_zero, x, 0), count - is_zero
    vanishing = ops.where(others == 0, 1, ops.where(others == 1, zeros.sum(axis, True) - zeros, 0))
    return grad * (total / rest * vanishing)


def _extreme(name: str, function: Function) -> Op:
    def infer(x: Meta, axis: Axis = None, keepdims: bool = False) -> Meta:
        if not _count(x.shape, axis):
            raise ValueError(f"the {name} of no elements is undefined; reduce over axes that are not empty")
        return Meta(_reduced_shape(x.shape, axis, keepdims), x.dtype)

    infer.__name__ = infer.__qualname__ = name
    declared = op(spmd=lambda x, axis, keepdims: _rule(x, axis, keepdims, combine=name), samples=_SAMPLES)(infer)
    _with_kernel(declared, function)

    @declared.grad
    def _(grad: Tensor, x: Tensor, axis: Axis, out: Tensor) -> Tensor:
        kept = _reduced_shape(x.shape, axis, True)
        winners = (x == out.reshape(kept)).astype(arithmetic_dtype(x.dtype))
        return winners * (grad.reshape(kept) / winners.sum(axis, keepdims=True))  # ties share it

    return declared


@composite(samples=_SAMPLES)
def mean(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The sum over the global count, so that uneven shards weigh what they should."""
    if x.dtype in HALVES:
        return (_unrounded_sum(x, axis, keepdims) / _count(x.shape, axis)).astype(x.dtype)
    return sum(as_float(x), axis, keepdims) / _count(x.shape, axis)


@composite(samples=[*_SAMPLES[:-1], {"x": (5, 3), "axis": 0, "ddof": 1}])
@widening
def var(x: Tensor, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The sum of squared deviations from the mean, over the count less `ddof`."""
    if isinstance(axis, bool):
        raise TypeError("axis must be integers or None")
    deviations = as_float(x) - mean(x, axis, True)
    return _sum_of_squares(deviations, axis, keepdims) / max(_count(x.shape, axis) - int(ddof), 0)


@composite(samples=_SAMPLES[:-1])
@widening
def std(x: Tensor, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The square root of `var`."""
    return raised(var(x, axis, keepdims, ddof=ddof), 0.5)


@composite(samples=[(_WITH_ZEROS, 0)])
def count_nonzero(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """How many elements are non-zero."""
    return sum(x != 0, axis, keepdims)


@composite(samples=[(np.eye(5, 3, dtype=bool), 1), (np.eye(5, 3, dtype=bool),)])
def any(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    return count_nonzero(x, axis, keepdims) > 0


@composite(samples=[(~np.eye(5, 3, dtype=bool), 1), (~np.eye(5, 3, dtype=bool),)])
def all(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return sum(x == 0, axis, keepdims) == 0


def raised(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, with a slope of zero at zero where it would be infinite: that would spread NaN."""
    if exponent >= 1:
        return x**exponent
    if exponent == 0.5 and not x.requires_grad:
        return x.sqrt()
    vanishes = x == 0
    safe = ops.where(vanishes, 1, x)
    return ops.where(vanishes, 0 if exponent > 0 else math.inf, safe.sqrt() if exponent == 0.5 else safe**exponent)


def as_float(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else x.astype(np.float64)


def rounded(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """The float32 result of a formula on operands of `dtype`, in that dtype if it is of 16 bits."""
    return x.astype(dtype) if dtype in HALVES else x


_extremes = [_extreme("max", reduce.largest), _extreme("min", reduce.smallest)]

for _reduction in (sum, prod, mean, var, std):
    _reduction.autocast(widens="x")

OPS = [sum, prod, count_nonzero, *_extremes, mean, var, std, any, all, _unrounded_sum, _sum_of_squares]
