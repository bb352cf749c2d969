"""Scaling gradients: by a number, down to a norm, and back from a loss scale."""

from typing import Any, NamedTuple

import numpy as np

from shardwise.core import (
    FLOATS,
    INTEGERS,
    Factors,
    Meta,
    SelectedRows,
    Tensor,
    arithmetic_dtype,
    composite,
    is_float,
    op,
    ops,
    result_type,
    widening,
)
from shardwise.kernels import Array
from shardwise.kernels.ops import optim, sparse
from shardwise.kernels.runtime.devices import backend
from shardwise.plugins.halves import widens_on_cpu
from shardwise.plugins.optim.operands import SHAPE, STORED


@op(
    spmd=Factors("..., *, * -> ...", linear="x", added="bias"),
    samples=[(SHAPE,), (SHAPE, (1,), ()), ((), (), (1,), False), (SHAPE, 2, 3, False)],
)
def scale(x: Meta, scale: Meta = 1, bias: Meta = 0, bias_after_scale: bool = True) -> Meta:  # type: ignore[assignment]
    """`x * scale + bias`, or else `(x + bias) * scale`. Of a `SelectedRows` it maps the values and keeps the rows."""
    if scale.size != 1 or bias.size != 1:
        raise ValueError("scale and bias must each be one number")
    return x if is_float(x.dtype) else Meta(x.shape, result_type(x.dtype, scale.dtype, bias.dtype))


@scale.kernel("cpu cuda", dtypes=FLOATS + INTEGERS)
def _(x: Array, scale: Array, bias: Array, bias_after_scale: bool, out: Array) -> None:
    backend(x).optim.scale(x, scale, bias, bool(bias_after_scale), out)


@scale.when_sparse("x")
def _(x: SelectedRows, scale: Any, bias: Any, bias_after_scale: bool) -> SelectedRows:
    return SelectedRows(x.rows, ops.scale(x.value, scale, bias, bias_after_scale), x.height)


scale.grad(lambda grad, scale: ops.scale(grad, scale), of="x")


@scale.grad(of="scale")
@widening
def _(grad: Tensor, x: Tensor, scale: Meta, bias: Tensor, bias_after_scale: bool) -> Tensor:
    return (grad * (x if bias_after_scale else x + bias.reshape(()))).sum().reshape(scale.shape)


@scale.grad(of="bias")
@widening
def _(grad: Tensor, scale: Tensor, bias: Meta, bias_after_scale: bool) -> Tensor:
    return (grad.sum() if bias_after_scale else grad.sum() * scale).reshape(bias.shape)


@op(spmd=Factors("... -> _", summed="..."), samples=[(SHAPE,)])
def _square_sum(x: Meta) -> Meta:
    """The sum of squares in float64. It has a dimension so that it may stay Partial, and many share one all-reduce."""
    return Meta((1,), np.dtype(np.float64))


widens_on_cpu(_square_sum, dtypes=FLOATS)(lambda x, out: backend(x).reduce.square_sum(x, out))
_square_sum.kernel("cpu cuda", dtypes=FLOATS, sparse="x")(
    lambda x, out: backend(out).reduce.square_sum(sparse.merged(x)[1], out)
)
_square_sum.grad(lambda grad, x: 2 * grad.reshape(()) * x)


@composite(samples=[(SHAPE, 1.0), (SHAPE, 100.0), ((), 0.01)])
def clip_by_norm(x: Tensor, max_norm: float) -> Tensor:
    """`x`, scaled down if its 2-norm is above `max_norm`. Of a `SelectedRows`, repeated rows are added up first."""
    if not is_float(x.dtype) or not max_norm >= 0:
        raise ValueError("x must be floats, and max_norm 0 or more")
    squares = _square_sum(x).reshape(())
    within = squares <= float(max_norm) * float(max_norm)
    factor = ops.where(within, 1.0, float(max_norm) / ops.where(within, 1.0, squares).sqrt())
    return scale(x, factor.astype(arithmetic_dtype(x.dtype)))


@clip_by_norm.when_sparse("x")
def _(x: SelectedRows, max_norm: float) -> SelectedRows:
    x = x.merged()
    return SelectedRows(x.rows, clip_by_norm(x.value, max_norm), x.height)


class Finding(NamedTuple):
    found_infinite: Meta


@op(
    spmd=Factors("..., * -> _", each="...", summed="...", combine="max", termwise="x"),
    updates={"x": "out"},
    on_host="scale",
    samples=[([SHAPE, (4,), ()], 8.0), ([SHAPE, np.array([1, 2, 3, np.inf])], np.array([0.5]))],
)
def check_finite_and_unscale_(x: list[Meta], scale: Meta) -> Finding:
    """Divide each of `x` by `scale`, and tell all ranks whether any element is infinite or NaN.

    A partial sum is not reduced, and each rank checks its own term, so only that flag is communicated.
    """
    if scale.size != 1 or not all(is_float(entry.dtype) for entry in x):
        raise ValueError("x must be a list of floats, and scale one number")
    return Finding(Meta((1,), np.dtype(bool)))


@check_finite_and_unscale_.kernel("cpu cuda", dtypes=STORED)
def _(x: list[Array], scale: Array, found_infinite: Array) -> None:
    found_infinite.fill(False)
    divisor = float(scale.item())
    for entry in x:
        optim.unscale(entry, divisor, found_infinite)


OPS = [scale, clip_by_norm, check_finite_and_unscale_, _square_sum]
