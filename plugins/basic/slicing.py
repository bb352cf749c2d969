"""Slices. One of a split dimension moves nothing: each rank keeps its part, and the shards become uneven."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.core import Factors, Meta, Tensor, Window, collective, op, piece_of, tiling_of
from shardwise.dist import Piece, all_to_all, get_rank, group_along
from shardwise.kernels import Array
from shardwise.kernels.runtime.shapes import bits
from shardwise.plugins.axes import Axis, factor_names, some_axes, term
from shardwise.plugins.halves import widens_on_cpu

Spans = Sequence[tuple[int, ...]]  # for each dimension, the start, stop and step of an ascending `range`


def _terms(spans: Spans) -> tuple[list[Any], list[Any]]:
    """The terms of the whole and of the part."""
    names = term(len(spans))
    return names, [Window(name, start, step) for name, (start, _, step) in zip(names, spans, strict=True)]


def _local_index(spans: Spans, whole: Any, part: Any) -> tuple[Any, ...]:
    """Where the part's box lies in the array that holds the whole's box."""
    index = []
    for (start, _, step), origin, first, count in zip(spans, whole.start, part.start, part.shape, strict=True):
        begin = start + first * step - origin
        index.append(slice(begin, begin + count * step, step) if count else slice(0, 0))
    return (*index, ...)


def _slice_rule(x: Meta, spans: Spans) -> Factors:
    whole, part = _terms(spans)
    return Factors(([whole], [part]), linear="x")


@op(spmd=_slice_rule, samples=[((7, 4), ((1, 7, 2), (0, 4, 3))), ((5, 3), ((3, 5, 1), (0, 3, 1)))])
def _slice(x: Meta, spans: Spans) -> Meta:
    return Meta(tuple(len(range(*span)) for span in spans), x.dtype)


_slice.view(lambda x, spans, boxes: x[_local_index(spans, boxes.x, boxes.out)])


@_slice.grad
def _(grad: Tensor, x: Meta, spans: Spans) -> Tensor:
    return _unslice(grad, spans, x.shape)


def _unslice_rule(x: Meta, spans: Spans, shape: Sequence[int]) -> Factors:
    whole, part = _terms(spans)
    return Factors(([part], [whole]), linear="x")


@op(spmd=_unslice_rule, samples=[((3, 2), ((1, 7, 2), (0, 4, 3)), (7, 4))])
def _unslice(x: Meta, spans: Spans, shape: Sequence[int]) -> Meta:
    """Zeros of `shape`, with `x` at `spans`."""
    return Meta(tuple(shape), x.dtype)


@widens_on_cpu(_unslice, strided=True)
def _(x: Array, spans: Spans, shape: Sequence[int], out: Array, boxes: Any) -> None:
    bits(out).fill(0)  # NumPy would fill with bfloat16 one element at a time
    out[_local_index(spans, boxes.out, boxes.x)] = x


_unslice.grad(lambda grad, spans: _slice(grad, spans))


def _flip_rule(x: Meta, axis: Axis) -> Factors:
    return Factors(([term(x.ndim)], [term(x.ndim)]), whole=factor_names(some_axes(axis, x.ndim)), linear="x")


@op(spmd=_flip_rule, samples=[((5, 3),), ((4, 5, 3), 1)])
def flip(x: Meta, axis: Axis = None) -> Meta:
    """`x` backwards along `axis`, by default along all."""
    some_axes(axis, x.ndim)
    return x


@flip.view
def _flipped(x: Array, axis: Axis) -> Array:
    """On a GPU it is a copy, since CuPy garbles negative strides when it hands an array to numba, MPI or others."""
    view = np.flip(x, some_axes(axis, x.ndim)) if x.ndim else x
    return view if isinstance(x, np.ndarray) else view.copy()


flip.grad(lambda grad, axis: flip(grad, axis))


@flip.when_split
def _(x: Tensor, axis: Axis) -> Tensor:
    for dim in some_axes(axis, x.ndim):
        x = _mirror(x, dim)
    return x


@collective()
def _mirror(x: Tensor, dim: int) -> Piece:
    """Each rank reverses its block, and swaps it with the rank as far from the other end."""
    piece, tiling = piece_of(x, rounded=False), tiling_of(x)
    axes = tiling.layout.splits[dim]
    dim_offsets = tuple(x.shape[dim] - offset for offset in reversed(tiling.dim_offsets(dim)))
    target = tiling if dim_offsets == tiling.dim_offsets(dim) else tiling.with_dim(dim, axes, dim_offsets)
    if piece.array is None or (box := target.box_of(get_rank())) is None:
        return Piece(None, target, x.dtype)
    group = group_along(x.process_mesh, axes, get_rank())
    array = np.empty(box.shape, piece.array.dtype, like=piece.array)
    peer = group[-1 - group.index(get_rank())]
    all_to_all([(peer, _flipped(piece.array, dim))], [(peer, array)], group, piece)
    return Piece(array, target, x.dtype)


_mirror.grad(lambda grad, dim: flip(grad, dim))


def _ascending(entries: range) -> tuple[int, int, int]:
    if not entries:
        return 0, 0, 1
    first, last = sorted((entries[0], entries[-1]))
    return first, last + 1, abs(entries.step) if last > first else 1


def sliced(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The entries that a range for each dimension names. It may be `x` itself."""
    spans = list(map(_ascending, ranges))
    part = x if spans == [(0, length, 1) for length in x.shape] else _slice(x, spans)
    backwards = [dim for dim, entries in enumerate(ranges) if entries.step < 0]
    return flip(part, backwards) if backwards else part


OPS = [flip, _slice, _unslice]
