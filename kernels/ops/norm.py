"""Normalisation over the last dimension: layer norm if `centered`, and otherwise RMS norm."""

from typing import Any

import numpy as np

from shardwise.kernels.cpu.halves import by_blocks, computed_in, widened
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import filled, rows


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float, out: Array) -> None:
    _normalize(x, weight, bias, eps, True, out)


def rms_norm(x: Array, weight: Array | None, eps: float, out: Array) -> None:
    _normalize(x, weight, None, eps, False, out)


def norm_grad(upstream: Array, x: Array, weight: Array | None, eps: float, centered: bool, out: Array) -> None:
    dtype, loop = computed_in(x.dtype), backend(x).norm.input_grad
    given = _or_filled(weight, 1, dtype, x), dtype.type(eps), centered
    by_blocks(lambda upstream, x, out: loop(upstream, x, *given, out), rows(out), rows(upstream), rows(x))


def vector_grads(upstream: Array, x: Array, eps: float, centered: bool, weight_grad: Array, bias_grad: Array) -> None:
    backend(x).norm.vector_grads(rows(upstream), rows(x), weight_grad.dtype.type(eps), centered, weight_grad, bias_grad)


def _normalize(x: Array, weight: Array | None, bias: Array | None, eps: float, centered: bool, out: Array) -> None:
    dtype, loop = computed_in(x.dtype), backend(x).norm.normalize
    given = _or_filled(weight, 1, dtype, x), _or_filled(bias, 0, dtype, x), dtype.type(eps), centered
    by_blocks(lambda x, out: loop(x, *given, out), rows(out), rows(x))


def _or_filled(vector: Array | None, value: int, dtype: np.dtype[Any], x: Array) -> Array:
    return filled(x.shape[-1], value, dtype, x) if vector is None else widened(vector)
