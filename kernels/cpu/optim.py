"""Optimizer updates. Each formula is one pass over flat arrays, with its scalars worked out in float64 beforehand."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.kernels.cpu import sparse
from shardwise.kernels.jit import Array, Function, compiled
from shardwise.kernels.scalar import maximum

_EVERY_ROW = ...


def update(
    formula: Function,
    param: Array,
    master: Array | None,
    grad: Any,
    state: Sequence[Array | None],
    *scalars: Any,
    lazy: bool = False,
) -> None:
    """Run `formula(weights, grad, *state, *scalars)` in float32 or float64, on `master` if there is one.

    A sparse `grad` acts as its dense form; but if `lazy`, rows that it does not list are neither read nor written.
    """
    rows: Any = _EVERY_ROW
    if not isinstance(grad, np.ndarray):
        rows, grad = sparse.merged(grad) if lazy else (_EVERY_ROW, sparse.dense(grad))
    stored = [param if master is None else master, *state]
    if rows is _EVERY_ROW and param.itemsize > 2 and master is None:
        formula(param.ravel(), grad.ravel(), *[None if slot is None else slot.ravel() for slot in state], *scalars)
        return
    working = [None if array is None else sparse.widened(array[rows]) for array in stored]
    weights, *slots = (None if array is None else array.ravel() for array in working)
    formula(weights, sparse.widened(grad).ravel(), *slots, *scalars)
    with np.errstate(all="ignore"):
        for array, result in zip([*stored, None if master is None else param], [*working, working[0]], strict=True):
            if array is not None and result is not None and not np.may_share_memory(array, result):
                array[rows] = result


@compiled
def sgd(param: Array, grad: Array, lr: float) -> None:
    rate = param.dtype.type(lr)
    for i in range(param.size):
        param[i] -= rate * grad[i]


@compiled
def momentum(
    param: Array, grad: Array, velocity: Array, lr: float, mu: float, nesterov: bool, rescale: float, decay: float
) -> None:
    real = param.dtype.type
    rate, keep, gain, pull = real(lr), real(mu), real(rescale), real(decay)
    for i in range(param.size):
        g = gain * grad[i] + pull * param[i] if decay else gain * grad[i]
        v = velocity[i] = keep * velocity[i] + g
        param[i] -= rate * (g + keep * v if nesterov else v)


@compiled
def adagrad(param: Array, grad: Array, moment: Array, lr: float, epsilon: float) -> None:
    rate, floor = param.dtype.type(lr), param.dtype.type(epsilon)
    for i in range(param.size):
        g = grad[i]
        h = moment[i] = moment[i] + g * g
        param[i] -= rate * g / (math.sqrt(h) + floor)


@compiled
def adam(
    param: Array,
    grad: Array,
    moment1: Array,
    moment2: Array,
    moment2_max: Array | None,
    lr: float,
    betas: tuple[float, float],
    beta_powers: tuple[float, float],
    epsilon: float,
    decay: float,
) -> None:
    real = param.dtype.type
    keep1, keep2, new1, new2 = real(betas[0]), real(betas[1]), real(1 - betas[0]), real(1 - betas[1])
    rate, correction = real(lr / (1 - beta_powers[0])), real(1 / math.sqrt(1 - beta_powers[1]))
    shrink, floor = real(1 - lr * decay), real(epsilon)
    for i in range(param.size):
        g = grad[i]
        m = moment1[i] = keep1 * moment1[i] + new1 * g
        v = moment2[i] = keep2 * moment2[i] + new2 * g * g
        if moment2_max is not None:
            v = moment2_max[i] = maximum(moment2_max[i], v)
        param[i] = param[i] * shrink - rate * m / (math.sqrt(v) * correction + floor)


@compiled
def adamax(
    param: Array,
    grad: Array,
    moment: Array,
    inf_norm: Array,
    lr: float,
    betas: tuple[float, float],
    beta1_power: float,
    epsilon: float,
) -> None:
    real = param.dtype.type
    keep1, keep2, new1 = real(betas[0]), real(betas[1]), real(1 - betas[0])
    rate, floor = real(lr / (1 - beta1_power)), real(epsilon)
    for i in range(param.size):
        g = grad[i]
        m = moment[i] = keep1 * moment[i] + new1 * g
        n = inf_norm[i] = maximum(abs(g), keep2 * inf_norm[i] + floor)
        param[i] -= rate * m / n


def scale(x: Array, factor: Any, bias: Any, bias_after_scale: bool, out: Array) -> None:
    number = out.dtype.type
    _scale(x.astype(out.dtype, copy=False).ravel(), number(factor), number(bias), bias_after_scale, out.ravel())


def unscale(x: Array, scale: float) -> bool:
    """Divide in place. Returns whether every result is finite."""
    wide = sparse.widened(x)
    finite = _unscale(wide.ravel(), scale)
    if wide is not x:
        with np.errstate(all="ignore"):
            x[...] = wide
            finite = bool(np.isfinite(x).all())
    return finite


@compiled
def _scale(x: Array, factor: Any, bias: Any, bias_after_scale: bool, out: Array) -> None:
    for i in range(x.size):
        out[i] = x[i] * factor + bias if bias_after_scale else (x[i] + bias) * factor


@compiled
def _unscale(x: Array, scale: float) -> bool:
    inverse, finite = x.dtype.type(1 / scale), True
    for i in range(x.size):
        x[i] *= inverse
        finite &= math.isfinite(x[i])
    return finite
