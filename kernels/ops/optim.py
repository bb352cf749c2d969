"""Optimizer updates. Each formula is one pass over flat arrays, with its numbers worked out in float64 beforehand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.kernels import cpu
from shardwise.kernels.cpu.halves import computed_in
from shardwise.kernels.ops import sparse
from shardwise.kernels.ops.elementwise import convert
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array, Function

_EVERY_ROW = ...


def update(
    formula: Function,
    param: Array,
    master: Array | None,
    grad: Any,
    state: Sequence[Array],
    *numbers: float,
    lazy: bool = False,
) -> None:
    """Run one of the formulas of `updates` in float32 or float64, on `master` if there is one.

    A sparse `grad` acts as its dense form; but if `lazy`, rows that it does not list are neither read nor written.
    """
    rows: Any = _EVERY_ROW
    if isinstance(grad, tuple):
        rows, grad = sparse.merged(grad) if lazy else (_EVERY_ROW, sparse.dense(grad))
    if rows is _EVERY_ROW and param.itemsize > 2 and master is None:
        _run(formula, param, grad, state, numbers)
        return
    stored = [param if master is None else master, *state]
    weights, *working_state = working = [sparse.upcast(array[rows]) for array in stored]
    _run(formula, weights, sparse.upcast(grad), working_state, numbers)
    with np.errstate(all="ignore"):
        for array, result in zip(stored, working, strict=True):
            if rows is not _EVERY_ROW or array.dtype != result.dtype:
                _store(result, array, rows)
        if master is not None:
            _store(weights, param, rows)


def _store(result: Array, array: Array, rows: Any) -> None:
    if rows is _EVERY_ROW:
        convert(result, array)
    else:
        array[rows] = result


def unscale(x: Array, scale: float, overflowed: Array) -> None:
    """Divide in place, and set `overflowed[0]` if any result is not finite."""
    with np.errstate(all="ignore"):
        factor = np.divide(1, scale)
        if backend(x) is cpu:
            cpu.optim.multiply_and_check(x.ravel(), computed_in(x.dtype).type(factor), overflowed)
            return
        wide = sparse.upcast(x)
        backend(x).optim.multiply_and_check(wide.ravel(), wide.dtype.type(factor), overflowed)
        if wide is not x:
            convert(wide, x)
            backend(x).optim.multiply_and_check(sparse.upcast(x).ravel(), wide.dtype.type(1), overflowed)


def _run(formula: Function, param: Array, grad: Array, state: Sequence[Array], numbers: Sequence[float]) -> None:
    flat = tuple([array.ravel() for array in state])
    backend(param).optim.loop(formula)(param.ravel(), grad.ravel(), flat, tuple(map(param.dtype.type, numbers)))
