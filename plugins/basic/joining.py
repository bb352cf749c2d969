"""Joining tensors along a dimension, and taking them apart. Along a split one, it is an all-to-all."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.core import Meta, Tensor, collective, composite, from_piece, op, ops, piece_of, result_type, tiling_of
from shardwise.dist import Piece, Tiling, get_rank, ways
from shardwise.kernels import Array
from shardwise.kernels.cpu import halves
from shardwise.plugins.axes import along, one_axis, resized
from shardwise.plugins.halves import widens_on_cpu


@op(
    spmd=lambda tensors, axis: along(tensors[0], axis, linear="tensors"),
    samples=[([(2, 3), (5, 3)],), ([(5, 1), (5, 0), (5, 3)], -1)],
)
def concat(tensors: list[Meta], axis: int = 0) -> Meta:
    """The tensors end to end along an existing axis."""
    if len({resized(x.shape, axis, 0) for x in tensors}) != 1:
        raise ValueError(f"the shapes may differ along axis {axis} only")
    length = sum(x.shape[axis] for x in tensors)
    return Meta(resized(tensors[0].shape, axis, length), result_type(*(x.dtype for x in tensors)))


@widens_on_cpu(concat, strided=True)
def _(tensors: list[Array], axis: int, out: Array) -> None:
    if halves.has_halves(out, *tensors):
        tensors = [halves.converted(x, out.dtype) for x in tensors]
    np.concatenate(tensors, axis, out)


@concat.when_split
def _(tensors: list[Tensor], axis: int) -> Tensor:
    dtype = result_type(*(x.dtype for x in tensors))
    return _concat_across([x if x.dtype == dtype else x.astype(dtype) for x in tensors], axis % tensors[0].ndim)


@collective()
def _concat_across(tensors: list[Tensor], axis: int) -> Piece:
    dim_offsets = list(itertools.accumulate((x.shape[axis] for x in tensors), initial=0))
    model = max(map(tiling_of, tensors), key=lambda t: (ways(t.layout, t.layout.splits[axis]), t.shape[axis]))
    whole = model._replace(shape=resized(model.shape, axis, dim_offsets[-1])).with_partial(())
    whole = whole.with_dim(axis, model.layout.splits[axis])
    parts: list[Any] = [
        piece_of(x, part).array for x, part in zip(tensors, _windows(whole, axis, dim_offsets), strict=True)
    ]
    return Piece(None if parts[0] is None else np.concatenate(parts, axis), whole, tensors[0].dtype)


def _windows(whole: Tiling, axis: int, dim_offsets: Sequence[int]) -> list[Tiling]:
    """The layouts of the parts between `dim_offsets`, as they lie within `whole`."""
    return [
        whole._replace(shape=resized(whole.shape, axis, stop - start)).with_dim(
            axis,
            whole.layout.splits[axis],
            tuple(min(max(offset, start), stop) - start for offset in whole.dim_offsets(axis)),
        )
        for start, stop in itertools.pairwise(dim_offsets)
    ]


@concat.grad
@_concat_across.grad
def _(grad: Tensor, tensors: list[Meta], axis: int) -> list[Tensor]:
    return split(grad, list(itertools.accumulate(x.shape[axis] for x in tensors[:-1])), axis)


def _dim_offsets(length: int, indices_or_sections: int | Sequence[int]) -> list[int]:
    if isinstance(indices_or_sections, Sequence):
        dim_offsets = [0, *(slice(index).indices(length)[1] for index in indices_or_sections), length]
        if dim_offsets != sorted(dim_offsets):
            raise ValueError("the indices must ascend")
        return dim_offsets
    if not 0 < indices_or_sections <= max(length, 2**16) or length % indices_or_sections:
        raise ValueError(
            f"a length of {length} has no {indices_or_sections} equal parts; give the indices to split at, "
            f"which for parts of a size are range(size, {length}, size)"
        )
    return [part * (length // indices_or_sections) for part in range(indices_or_sections + 1)]


@op(spmd=lambda x, indices_or_sections, axis: along(x, axis, linear="x"), samples=[((5, 6), 3, 1), ((5, 3), [1, 1, 4])])
def split(x: Meta, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Meta]:
    """A list of that many equal parts, or of the parts between those indices."""
    dim_offsets = _dim_offsets(x.shape[one_axis(axis, x.ndim)], indices_or_sections)
    return [Meta(resized(x.shape, axis, stop - start), x.dtype) for start, stop in itertools.pairwise(dim_offsets)]


@split.view
def _(x: Array, indices_or_sections: int | Sequence[int], axis: int) -> list[Array]:
    before = (slice(None),) * (axis % x.ndim)
    return [
        x[*before, start:stop] for start, stop in itertools.pairwise(_dim_offsets(x.shape[axis], indices_or_sections))
    ]


@split.when_split
def _(x: Tensor, indices_or_sections: int | Sequence[int], axis: int) -> list[Tensor]:
    return _split_across(x, _dim_offsets(x.shape[axis], indices_or_sections), axis % x.ndim)


@collective()
def _split_across(x: Tensor, dim_offsets: Sequence[int], axis: int) -> list[Piece]:
    """Each part is spread over all the ranks again, or the queries of a fused product would all lie on the first."""
    piece, parts, start = piece_of(x, rounded=False), [], 0
    for window in _windows(piece.tiling, axis, dim_offsets):
        box, block = window.box_of(get_rank()), None
        if piece.array is not None and box is not None:
            block = piece.array[*[slice(None)] * axis, start : (start := start + box.shape[axis])]
        part = from_piece(Piece(block, window, x.dtype, piece.lineage))
        parts.append(piece_of(part, window.with_dim(axis, window.layout.splits[axis]), rounded=False))
    return parts


split.grad(lambda grad, axis: concat(grad, axis))
_split_across.grad(lambda grad, axis: concat(grad, axis))


@composite(samples=[((3, 5),), ((5, 2), -1)])
def unbind(x: Tensor, axis: int = 0) -> list[Tensor]:
    """The entries along `axis`, each without that dimension."""
    length = x.shape[one_axis(axis, x.ndim)]
    return [part.squeeze(axis) for part in split(x, length, axis)] if length else []


@composite(samples=[([(5, 3), (5, 3)], 1)])
def stack(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """The tensors side by side along a new axis."""
    if len({x.shape for x in tensors}) != 1:
        raise ValueError("it needs one or more tensors, all of one shape")
    return concat([ops.expand_dims(x, axis) for x in tensors], axis)


OPS = [concat, split, stack, unbind]
