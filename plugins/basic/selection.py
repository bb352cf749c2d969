"""Ops that put the entries of each line in order, or find the best of them."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from shardwise.core import (
    Meta,
    Tensor,
    arithmetic_dtype,
    collective,
    composite,
    from_piece,
    is_float,
    op,
    ops,
    piece_of,
    tiling_of,
    widening,
)
from shardwise.dist import Array, Piece, Tiling, get_rank
from shardwise.kernels.ops import select
from shardwise.plugins.axes import along, one_axis, positions, resized
from shardwise.plugins.basic.gathering import _add_along_axis, blank, take_along_axis

_INDEX = np.dtype(np.int64)


class Chosen(NamedTuple):
    values: Meta
    indices: Meta


def _back_in_place(grad_values: Tensor, x: Tiling, axis: int, indices: Tensor) -> Tensor:
    return _add_along_axis(grad_values, indices, blank(x, grad_values), axis)


@collective()
def _best_across(x: Tensor, k: int, axis: int, largest: bool) -> Piece:
    """The indices of the `k` best along a split axis, found among each rank's own `k` best."""
    tiling = tiling_of(x).with_partial(())
    piece, box = piece_of(x, tiling), tiling.box_of(get_rank())
    result = tiling._replace(shape=resized(x.shape, axis, k)).with_dim(axis, ())
    if piece.array is None or box is None:
        return Piece(None, result, _INDEX)
    lengths = [min(k, stop - start) for start, stop in itertools.pairwise(tiling.dim_offsets(axis))]
    offsets = (0, *itertools.accumulate(lengths))
    offers = tiling._replace(shape=resized(x.shape, axis, offsets[-1]))
    offers = offers.with_dim(axis, tiling.layout.splits[axis], offsets)

    def best(values: Array, count: int) -> Array:
        found = np.empty(resized(values.shape, axis, count), _INDEX, like=values)
        select.best_indices(values.astype(arithmetic_dtype(x.dtype), copy=False), axis, largest, found)
        return found

    def from_all(offer: Array) -> Any:
        offered = from_piece(Piece(offer, offers, offer.dtype, piece.lineage))
        return piece_of(offered, offers.with_dim(axis, ())).array

    # Equal offers arrive in the order of their indices, so ties still go to the lowest.
    own = best(piece.array, min(k, box.shape[axis]))
    winners = best(from_all(np.take_along_axis(piece.array, own, axis)), k)
    return Piece(np.take_along_axis(from_all(own + box.start[axis]), winners, axis), result, _INDEX)


@op(spmd=lambda x, k, axis: along(x, axis, outputs=2), samples=[((5, 6), 2), ((5, 3, 2), 5, 0)])
def topk(x: Meta, k: int, axis: int = -1) -> Chosen:
    """The `k` largest values along `axis`, descending, and their indices. Ties go to the lower index."""
    shape = resized(x.shape, axis, k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k must be between 0 and the length of the axis, {x.shape[axis]}")
    return Chosen(Meta(shape, x.dtype), Meta(shape, _INDEX))


topk.kernel("cpu cuda")(lambda x, k, axis, values, indices: select.top_k(x, axis, values, indices))
topk.grad(_back_in_place)


@topk.when_split
def _(x: Tensor, k: int, axis: int) -> tuple[Tensor, Tensor]:
    indices = _best_across(x.detach(), k, axis % x.ndim, True)
    return take_along_axis(x, indices, axis), indices


@op(spmd=lambda x, axis, largest: along(x, axis), samples=[((5, 3), 0, True)])
def _best_index(x: Meta, axis: int, largest: bool) -> Meta:
    shape = resized(x.shape, axis, 1)
    if not x.shape[axis]:
        raise ValueError("an empty axis has no best element")
    return Meta(shape, _INDEX)


_best_index.kernel("cpu cuda", strided=True)(lambda x, axis, largest, out: select.best_indices(x, axis, largest, out))
_best_index.when_split(lambda x, axis, largest: _best_across(x.detach(), 1, axis % x.ndim, largest))


def _position(x: Tensor, axis: int | None, keepdims: bool, largest: bool) -> Tensor:
    if axis is not None:
        index = _best_index(x, axis, largest)
        return index if keepdims else index.squeeze(axis)
    if not x.size or not any(tiling_of(x).layout.splits[1:]):
        return _best_index(x.flatten(), 0, largest).reshape([1] * x.ndim * keepdims)
    # Flattening would move the values.
    x = x.detach()
    index = ops.where((x == (x.max() if largest else x.min())) | (x != x), 0, x.size)
    for dim in range(x.ndim):
        index = index + positions(x.shape, dim) * math.prod(x.shape[dim + 1 :])
    return index.min(None, keepdims)


@composite(samples=[((5, 3),), ((5, 3), 1), ((5, 3), 0, True)])
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element along `axis`, by default of the flattened tensor."""
    return _position(x, axis, keepdims, largest=True)


@composite(samples=[((5, 3), None, True), ((5, 3), -1)])
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element along `axis`, by default of the flattened tensor."""
    return _position(x, axis, keepdims, largest=False)


@op(spmd=lambda x, axis, descending: along(x, axis, outputs=2), samples=[((5, 3), 0, False), ((3, 5), -1, True)])
def _sorted(x: Meta, axis: int, descending: bool) -> Chosen:
    one_axis(axis, x.ndim)
    return Chosen(x, Meta(x.shape, _INDEX))


_sorted.kernel("cpu cuda", strided=True)(select.sort)
_sorted.grad(_back_in_place)


def _in_order(x: Tensor, axis: int | None, descending: bool) -> tuple[Tensor, Tensor]:
    return _sorted(x.flatten(), 0, descending) if axis is None else _sorted(x, axis, descending)


@composite(samples=[((5, 3),), {"x": (5, 3), "axis": None, "descending": True}])
def sort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """Each line along `axis` in order, with NaN as the largest. None sorts the flattened tensor."""
    return _in_order(x, axis, descending)[0]


@composite(samples=[((5, 3), 0)])
def argsort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The indices that `sort` reads. Equal entries keep their order."""
    return _in_order(x, axis, descending)[1]


@composite(samples=[((5, 3),), ((4, 3), 0, True)])
@widening
def median(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The middle value along `axis`, or the mean of the two there; by default of all elements."""
    dim, ordered = 0 if axis is None else one_axis(axis, x.ndim), sort(x, axis)
    before, length = [slice(None)] * dim, ordered.shape[dim]
    middle = ordered[*before, max(length - 1, 0) // 2 : length // 2 + 1].mean(dim, True)
    if is_float(x.dtype) and length:
        middle = ops.where(ordered[*before, -1:].isnan(), np.nan, middle)
    if axis is None:
        return middle.reshape([1] * x.ndim * keepdims)
    return middle if keepdims else middle.squeeze(dim)


OPS = [topk, argmax, argmin, sort, argsort, median, _best_index, _sorted]
