"""Loops that apply a scalar function, with NumPy's broadcasting."""

from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np

from shardwise.kernels.runtime.jit import Array, Function, address_of, compiled, inlined
from shardwise.kernels.runtime.shapes import spread
from shardwise.kernels.runtime.threads import threaded

_ONE_ROW = np.array([[0, 1, 1]], np.int64)  # the walk when nothing broadcasts; a length of 0 stands for all


def unary(function: Function) -> Function:
    """The kernel `(x, out)`. It computes in the dtype of `out`."""

    def each(x: Array, out: Array) -> None:
        for i in range(out.size):
            out[i] = function(out.dtype.type(x[i]))

    loop = threaded(compiled(each), 0, 1, weight=2)
    return lambda x, out: loop(x.ravel(), out.ravel())


def binary(function: Function, *, compares: bool = False) -> Function:
    """The kernel `(x, y, out)`. It computes in the dtype of `out`, unless it `compares` the operands as they are."""
    operand = _as_it_is if compares else _as_result

    @inlined
    def line(x: Array, y: Array, out: Array, x_moves: int, y_moves: int) -> None:
        if x_moves and y_moves:
            for k in range(out.size):
                out[k] = function(operand(x[k], out), operand(y[k], out))
        elif x_moves:
            right = operand(y[0], out)
            for k in range(out.size):
                out[k] = function(operand(x[k], out), right)
        else:
            left = operand(x[0], out)
            for k in range(out.size):
                out[k] = function(left, operand(y[k], out))

    def pairs(x: Array, y: Array, out: Array, walk: Array) -> None:
        length = walk[0, 0] or max(out.size, 1)
        for row in range(out.size // length):
            i, j, rest = 0, 0, row
            for dim in range(1, len(walk)):
                index, rest = rest % walk[dim, 0], rest // walk[dim, 0]
                i, j = i + index * walk[dim, 1], j + index * walk[dim, 2]
            line(x[i:], y[j:], out[row * length : (row + 1) * length], walk[0, 1], walk[0, 2])

    broadcasting = compiled(pairs)
    alike = threaded(broadcasting, 0, 1, 2)

    def kernel(x: Array, y: Array, out: Array) -> None:
        if x.size == y.size == out.size:
            alike(x.ravel(), y.ravel(), out.ravel(), _ONE_ROW)
        else:
            broadcasting(x.ravel(), y.ravel(), out.ravel(), _walk(x.shape, y.shape))

    @cache
    def c_loop(*dtypes: np.dtype[Any]) -> int:
        x_type, y_type, out_type = (dtype.type for dtype in dtypes)

        def at_pointers(data: Any, steps: Any, size: int) -> None:
            x, y = numba.carray(data[0], size, x_type), numba.carray(data[1], size, y_type)
            line(x, y, numba.carray(data[2], size, out_type), steps[0], steps[1])

        bare = compiled(at_pointers)
        kept.append(bare)
        types = numba.types
        return address_of(bare, types.CPointer(types.voidptr), types.CPointer(types.intp), types.intp)

    kept: list[Function] = []  # an address is valid for as long as its kernel lives
    kernel.c_loop = c_loop  # type: ignore[attr-defined]  # the dispatcher calls that without Python
    return kernel


def comparison(function: Function) -> Function:
    """The kernel `(x, y, out)` of a function that has a ufunc's name."""
    loop, exact = binary(function, compares=True), by_ufunc(getattr(np, function.__name__))
    # numba would compare signed with unsigned integers as floats.
    return lambda x, y, out: (exact if x.dtype.kind + y.dtype.kind in ("iu", "ui") else loop)(x, y, out)


def by_ufunc(ufunc: np.ufunc) -> Function:
    """The kernel for a function that NumPy computes as fast as a loop of ours would."""
    quiet = np.errstate(all="ignore")(lambda *operands, out: ufunc(*operands, out=out))
    return (lambda x, out: quiet(x, out=out)) if ufunc.nin == 1 else (lambda x, y, out: quiet(x, y, out=out))


def rounded(x: Array, decimals: int, out: Array) -> None:
    with np.errstate(all="ignore"):
        out[...] = np.round(x, decimals)


def clip(x: Array, min: Array | None, max: Array | None, out: Array) -> None:
    out[...] = x
    for bound, limit in ((min, np.maximum), (max, np.minimum)):
        if bound is not None:
            limit(out, bound, out=out, casting="unsafe")


def where(condition: Array, x: Array, y: Array, out: Array) -> None:
    x, y = (spread(operand.astype(out.dtype, copy=False), out.shape).ravel() for operand in (x, y))
    _select(spread(condition.astype(bool, copy=False), out.shape).ravel(), x, y, out.ravel())


@compiled
def _select(condition: Array, x: Array, y: Array, out: Array) -> None:
    for i in range(out.size):
        if_true, if_false = x[i], y[i]
        out[i] = if_true if condition[i] else if_false


@inlined
def _as_result(value: float, out: Array) -> float:
    return out.dtype.type(value)


@inlined
def _as_it_is(value: float, out: Array) -> float:
    return value


@lru_cache(maxsize=1024)
def _walk(x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> Array:
    """Rows of (length, step in x, step in y), innermost first, with dimensions merged where they broadcast alike.

    Shapes (4, 5, 6) and (5, 6) give [(30, 1, 1), (4, 30, 0)]. The innermost steps are always 0 or 1.
    """
    ndim = max(len(x_shape), len(y_shape))
    x_lengths, y_lengths = (shape[::-1] + (1,) * (ndim - len(shape)) for shape in (x_shape, y_shape))
    walk: list[list[int]] = []
    x_step = y_step = 1
    for x_length, y_length in zip(x_lengths, y_lengths, strict=True):
        length = max(x_length, y_length)
        if length > 1:
            steps = [x_step * (x_length > 1), y_step * (y_length > 1)]
            if walk and [step * walk[-1][0] for step in walk[-1][1:]] == steps:
                walk[-1][0] *= length
            else:
                walk.append([length, *steps])
        x_step, y_step = x_step * x_length, y_step * y_length
    return np.array(walk or [[1, 1, 1]], np.int64)
