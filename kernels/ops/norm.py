"""Layer normalisation over the last dimension."""

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import filled, rows


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float, out: Array) -> None:
    backend(x).norm.layer_norm(rows(x), _or_filled(weight, 1, x), _or_filled(bias, 0, x), x.dtype.type(eps), rows(out))


def layer_norm_grad(
    upstream: Array, x: Array, weight: Array | None, eps: float, x_grad: Array, weight_grad: Array, bias_grad: Array
) -> None:
    given = rows(upstream), rows(x), _or_filled(weight, 1, x), x.dtype.type(eps)
    backend(x).norm.layer_norm_grad(*given, rows(x_grad), weight_grad, bias_grad)


def _or_filled(vector: Array | None, value: int, x: Array) -> Array:
    return filled(x.shape[-1], value, x.dtype, x) if vector is None else vector
