"""The start of a pre-norm transformer block in one pass over memory: add the residual, then normalise."""

from typing import NamedTuple

import numba
import numpy as np
from numpy import ndarray

import shardwise as sw
from shardwise import Factors, Meta, Tensor

# Reordering lets the sums vectorise. No flag that assumes finite values is set, so NaN still propagates.
jit = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")


class Normed(NamedTuple):
    normed: Meta
    total: Meta


@sw.op(
    spmd=Factors("... c, c, ... c -> ... c, ... c", whole="c"),
    samples=[((2, 5, 4), (4,), (2, 5, 4)), ((5, 4), (4,))],
)
def add_rms_norm(x: Meta, weight: Meta, residual: Meta | None = None, eps: float = 1e-6) -> Normed:
    """`total = x + residual`, and its rows at unit root mean square, times `weight`."""
    if not x.ndim or weight != Meta(x.shape[-1:], x.dtype) or residual not in (None, x):
        raise ValueError("x and residual must be [..., width] and weight [width], all of one dtype")
    return Normed(x, x)


@add_rms_norm.kernel("cpu", dtypes=sw.FLOATS)
@jit
def _(x: ndarray, weight: ndarray, residual: ndarray | None, eps: float, normed: ndarray, total: ndarray) -> None:
    width, real = weight.size, x.dtype.type
    for start in range(0, x.size, max(width, 1)):
        given, row, out = x.ravel()[start:], total.ravel()[start:], normed.ravel()[start:]
        for k in range(width):
            row[k] = given[k]
        if residual is not None:
            added = residual.ravel()[start:]
            for k in range(width):
                row[k] += added[k]
        squares = real(0)
        for k in range(width):
            squares += row[k] * row[k]
        scale = real(1 / np.sqrt(squares / width + eps))
        for k in range(width):
            out[k] = row[k] * scale * weight[k]


class Gradients(NamedTuple):
    total_grad: Meta
    weight_grad: Meta


# Each rank adds up the weight's gradient over its own rows, so splitting them leaves that output Partial.
@sw.op(
    spmd=Factors("... c, ... c, ... c, c -> ... c, c", summed="...", whole="c"),
    samples=[((2, 5, 4), (2, 5, 4), (2, 5, 4), (4,), 1e-6)],
)
def _add_rms_norm_grad(grad_normed: Meta, grad_total: Meta, total: Meta, weight: Meta, eps: float) -> Gradients:
    """Infer-meta needs no body, since an output named `<x>_grad` is like `x`."""


@_add_rms_norm_grad.kernel("cpu", dtypes=sw.FLOATS)
@jit
def _(
    grad_normed: ndarray,
    grad_total: ndarray,
    total: ndarray,
    weight: ndarray,
    eps: float,
    total_grad: ndarray,
    weight_grad: ndarray,
) -> None:
    width, real = weight.size, total.dtype.type
    weight_grad[:] = 0
    for start in range(0, total.size, max(width, 1)):
        grad, direct = grad_normed.ravel()[start:], grad_total.ravel()[start:]
        row, out = total.ravel()[start:], total_grad.ravel()[start:]
        squares = along = real(0)
        for k in range(width):
            squares += row[k] * row[k]
            along += grad[k] * weight[k] * row[k]
        scale = real(1 / np.sqrt(squares / width + eps))
        shrink = real(along * scale**3 / width)
        for k in range(width):
            out[k] = direct[k] + grad[k] * weight[k] * scale - row[k] * shrink
        for k in range(width):
            weight_grad[k] += grad[k] * row[k] * scale


@add_rms_norm.grad
def _(grad: tuple[Tensor, Tensor], total: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    total_grad, weight_grad = _add_rms_norm_grad(*grad, total, weight, eps)
    return total_grad, weight_grad, total_grad


@sw.hookimpl
def register_ops() -> list[object]:
    return [add_rms_norm, _add_rms_norm_grad]
