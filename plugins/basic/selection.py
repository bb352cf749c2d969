"""Ops that find positions along an axis, and that read at positions."""

from typing import NamedTuple

import numpy as np

from shardwise.core import FLOATS, Meta, Tensor, composite, op
from shardwise.kernels.cpu import gather, select
from shardwise.kernels.jit import Array
from shardwise.plugins.axes import along, resized

_INDICES = np.array([[2, 0], [1, 1], [-1, 0], [0, 2], [2, 2]])
_INDEX = np.dtype(np.int64)


class TopK(NamedTuple):
    values: Meta
    indices: Meta


@op(spmd=lambda x, k, axis: along(x, axis, outputs=2), samples=[((5, 6), 2), ((5, 3, 2), 5, 0)])
def topk(x: Meta, k: int, axis: int = -1) -> TopK:
    """The `k` largest values along `axis`, descending, and their indices. Ties go to the lower index."""
    shape = resized(x.shape, axis, k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k must be between 0 and the length of the axis, {x.shape[axis]}")
    return TopK(Meta(shape, x.dtype), Meta(shape, _INDEX))


topk.kernel("cpu")(lambda x, k, axis, values, indices: select.top_k(x, axis, values, indices))


@topk.grad
def _(grad_values: Tensor, x: Meta, axis: int, indices: Tensor) -> Tensor:
    return _add_along_axis(grad_values, indices, axis, x.shape[axis])


@op(spmd=lambda x, axis, largest: along(x, axis), samples=[((5, 3), 0, True)])
def _best_index(x: Meta, axis: int, largest: bool) -> Meta:
    shape = resized(x.shape, axis, 1)
    if not x.shape[axis]:
        raise ValueError("an empty axis has no best element")
    return Meta(shape, _INDEX)


_best_index.kernel("cpu", strided=True)(lambda x, axis, largest, out: select.best_indices(x, axis, largest, out))


def _position(x: Tensor, axis: int | None, keepdims: bool, largest: bool) -> Tensor:
    if axis is None:
        return _best_index(x.flatten(), 0, largest).reshape([1] * x.ndim * keepdims)
    index = _best_index(x, axis, largest)
    return index if keepdims else index.squeeze(axis)


@composite(samples=[((5, 3),), ((5, 3), 1), ((5, 3), 0, True)])
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element along `axis`, by default of the flattened tensor."""
    return _position(x, axis, keepdims, largest=True)


@composite(samples=[((5, 3), None, True), ((5, 3), -1)])
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element along `axis`, by default of the flattened tensor."""
    return _position(x, axis, keepdims, largest=False)


@op(
    spmd=lambda x, indices, axis: along(x, axis, 2, linear="x"),
    constant="indices",
    samples=[((5, 3), _INDICES), ((3, 1), _INDICES, 0), ((5, 3), _INDICES[:1])],
)
def take_along_axis(x: Meta, indices: Meta, axis: int = -1) -> Meta:
    """The entries of each line along `axis` that the same line of `indices` names. Other dimensions broadcast."""
    if indices.dtype.kind not in "iu":
        raise TypeError("indices must be integers")
    if indices.ndim != x.ndim:
        raise ValueError("indices must have as many dimensions as x")
    return Meta(np.broadcast_shapes(resized(x.shape, axis, 1), indices.shape), x.dtype)


take_along_axis.kernel("cpu")(gather.take_along_axis)


@take_along_axis.grad
def _(grad: Tensor, x: Meta, indices: Tensor, axis: int) -> Tensor:
    return _add_along_axis(grad, indices, axis, x.shape[axis])


@op(
    spmd=lambda values, indices, axis, length: along(values, axis, 2, linear="values"),
    constant="indices",
    samples=[((5, 2), _INDICES, 1, 3)],
)
def _add_along_axis(values: Meta, indices: Meta, axis: int, length: int) -> Meta:
    """Zeros with `length` entries along `axis`, to which `values` are added at `indices`."""
    return Meta(resized(values.shape, axis, length), values.dtype)


@_add_along_axis.kernel("cpu", dtypes=FLOATS)
def _(values: Array, indices: Array, axis: int, length: int, out: Array) -> None:
    gather.add_along_axis(values, indices, axis, out)


_add_along_axis.grad(lambda grad, indices, axis: take_along_axis(grad, indices, axis))

OPS = [topk, argmax, argmin, take_along_axis, _best_index, _add_along_axis]
