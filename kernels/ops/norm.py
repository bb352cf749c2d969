"""Normalisation over the last dimension: layer norm if `centered`, and otherwise RMS norm."""

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import filled, rows


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float, out: Array) -> None:
    _normalize(x, weight, bias, eps, True, out)


def rms_norm(x: Array, weight: Array | None, eps: float, out: Array) -> None:
    _normalize(x, weight, None, eps, False, out)


def norm_grad(upstream: Array, x: Array, weight: Array | None, eps: float, centered: bool, out: Array) -> None:
    given = rows(upstream), rows(x), _or_filled(weight, 1, x), x.dtype.type(eps), centered
    backend(x).norm.input_grad(*given, rows(out))


def vector_grads(upstream: Array, x: Array, eps: float, centered: bool, weight_grad: Array, bias_grad: Array) -> None:
    backend(x).norm.vector_grads(rows(upstream), rows(x), x.dtype.type(eps), centered, weight_grad, bias_grad)


def _normalize(x: Array, weight: Array | None, bias: Array | None, eps: float, centered: bool, out: Array) -> None:
    given = rows(x), _or_filled(weight, 1, x), _or_filled(bias, 0, x), x.dtype.type(eps), centered
    backend(x).norm.normalize(*given, rows(out))


def _or_filled(vector: Array | None, value: int, x: Array) -> Array:
    return filled(x.shape[-1], value, x.dtype, x) if vector is None else vector
