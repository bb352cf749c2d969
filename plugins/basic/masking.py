"""Boolean indexing. Each rank keeps the entries that it selects, so only their counts are exchanged."""

import itertools
import math
from typing import Any

import numpy as np

from shardwise.core import Tensor, collective, common_mesh, composite, ops, piece_of, tiling_of
from shardwise.dist import Array, Piece, Tiling, all_gather, get_rank, group_along
from shardwise.plugins.axes import resized

_MASK = np.array([True, False, False, True, True])


def _selection(whole: Tiling, mask: Tensor, axis: int) -> tuple[tuple[slice | Array, ...], Tiling]:
    """The local index of the selected entries, and their layout. Communicates if `axis` is split."""
    mesh, axes = whole.layout.mesh, whole.layout.splits[axis]
    flags = piece_of(mask, Tiling.of(mesh, mask.shape, [axes], offsets=[whole.dim_offsets(axis)]))
    if flags.array is None:
        raise ValueError(
            f"the shape of its result depends on data, which rank {get_rank()} lacks, being outside {mesh}; "
            f"call it on that mesh's ranks only, or use where()"
        )
    group = group_along(mesh, axes, get_rank())
    counts = all_gather(np.array([int(np.count_nonzero(flags.array))]), [1] * len(group), group, flags)
    dim_offsets = tuple(itertools.accumulate(counts.tolist(), initial=0))
    selected = whole._replace(shape=resized(whole.shape, axis, dim_offsets[-1])).with_dim(axis, axes, dim_offsets)
    return (*[slice(None)] * axis, flags.array), selected


def _beside(x: Tensor, mask: Tensor, axis: int) -> Tiling:
    """The layout of `x`; or if it has no mesh, the one that follows the mask."""
    own, flags = tiling_of(x), tiling_of(mask)
    if x.is_dist():
        return own
    per_rank = own.layout.per_rank or flags.layout.per_rank
    whole = Tiling.of(common_mesh([own.layout, flags.layout]), x.shape, per_rank=per_rank)
    return whole.with_dim(axis, flags.layout.splits[0], flags.dim_offsets(0))


@collective(constant="mask", samples=[((5, 3), _MASK, 0), ((2, 5), _MASK, 1)])
def _compress(x: Tensor, mask: Tensor, axis: int) -> Piece:
    whole = _beside(x, mask, axis)
    index, selected = _selection(whole, mask, axis)
    array: Any = piece_of(x, whole).array
    return Piece(array[index], selected, x.dtype)


@_compress.grad
def _(grad: Tensor, x: Tiling, mask: Tensor, axis: int) -> Tensor:
    return _expand(grad, mask, axis, x.with_partial(()))


@collective(constant="mask")
def _expand(values: Tensor, mask: Tensor, axis: int, like: Tiling) -> Piece:
    """Zeros, with `values` where `mask` holds."""
    if like.layout.mesh is None:
        layouts = [tiling_of(values).layout, tiling_of(mask).layout]
        like = Tiling.of(common_mesh(layouts), like.shape, per_rank=any(layout.per_rank for layout in layouts))
    index, selected = _selection(like, mask, axis)
    box = like.box_of(get_rank())
    given: Any = piece_of(values, selected).array
    array = np.zeros(box.shape if box else (), values.dtype, like=given)
    array[index] = given
    return Piece(array, like, values.dtype)


_expand.grad(lambda grad, mask, axis: _compress(grad, mask, axis))


def masked(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """`x` where `mask` holds, which covers the dimensions from `axis` on."""
    flat = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    return _compress(flat, mask.flatten(), axis)


@composite(samples=[(np.eye(5, 3, dtype=bool),), (_MASK * 3,)])
def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """The indices of the non-zero elements in row-major order, as a tensor for each dimension."""
    if not x.ndim:
        raise ValueError("a 0-d tensor has no indices; reshape it")
    flags = (x != 0).flatten()
    flat = _compress(ops.full_like(flags, 1).cumsum() - 1, flags, 0)
    return tuple(flat // max(math.prod(x.shape[dim + 1 :]), 1) % max(length, 1) for dim, length in enumerate(x.shape))


OPS = [nonzero, _compress]
