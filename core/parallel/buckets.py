"""Reducing many gradients, and gathering many parameters, in few collectives.

All of it communicates: every rank must pass the same leaves in the same order.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwise.core.tensor._pool import pooled
from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of
from shardwise.core.tensor.dtypes import arithmetic_dtype
from shardwise.dist.comm.collectives import all_gather, reduce_scatter
from shardwise.dist.layout.mesh import Group, group_along
from shardwise.dist.layout.tiling import Array, Box, Piece, Tiling, ways
from shardwise.dist.reshard.executor import resolve
from shardwise.dist.runtime.world import get_rank

BUCKET_BYTES = 32 * 2**20


def reduce_gradients(leaves: Iterable[Tensor]) -> None:
    """Leave no `.grad` Partial, and under ZeRO, split. A sparse one is left for the op that reads it."""
    dense = [leaf for leaf in leaves if isinstance(leaf.grad, Tensor)]
    with pooled():
        _scatter_gradients([leaf for leaf in dense if leaf._zero is not None and leaf._zero.divides])
        for leaf in dense:
            layout = leaf.grad._spec.layout
            if layout.partial and ways(layout, layout.partial) == 1:
                leaf.grad = leaf.grad._resharded(leaf.grad._tiling.with_partial(()))
        for bucket in _buckets([leaf for leaf in dense if leaf.grad._spec.layout.partial], _partial_axes):
            _reduce(bucket)


def gather_parameters(shards: dict[Tensor, Tensor]) -> None:
    """Give each ZeRO parameter the value of which its ranks have just updated a shard each."""
    with pooled():
        for bucket in _buckets(list(shards), _zero_axis):
            _gather(bucket, [piece_of(shards.pop(leaf)) for leaf in bucket])


def _scatter_gradients(leaves: list[Any]) -> None:
    whole = []
    for leaf in leaves:
        zero, tiling = leaf._zero, leaf.grad._tiling
        if zero.axis in tiling.layout.partial and tiling.with_partial(()) == zero.declared:
            whole.append(leaf)
        elif tiling.with_partial(()) != zero.split:
            leaf.grad = leaf.grad._resharded(zero.split)
    for bucket in _buckets(whole, lambda leaf: (_zero_axis(leaf), leaf.grad.dtype)):
        _scatter(bucket)


def _partial_axes(leaf: Any) -> Hashable:
    return leaf.grad.process_mesh, leaf.grad._spec.layout.partial, leaf.grad.dtype


def _zero_axis(leaf: Any) -> Hashable:
    return leaf.process_mesh, leaf._zero.axis


def _buckets(leaves: Sequence[Tensor], kind: Callable[[Any], Hashable]) -> Iterator[list[Any]]:
    alike: dict[Hashable, list[Tensor]] = {}
    for leaf in leaves:
        alike.setdefault((kind(leaf), leaf.dtype, leaf.device), []).append(leaf)
    for group in alike.values():
        bucket: list[Tensor] = []
        filled = 0
        for leaf in group:
            # Ranks must agree on where buckets end, so this counts an even share and not the local shard.
            layout = leaf._spec.layout
            nbytes = leaf.size * arithmetic_dtype(leaf.dtype).itemsize // ways(layout, layout.split_axes)
            if bucket and filled + nbytes > BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(leaf)
            filled += nbytes
        yield bucket


def _joined(pieces: list[Piece]) -> Piece:
    """What a trace calls the pieces of a bucket."""
    layout, size = pieces[0].tiling.layout, sum(math.prod(piece.tiling.shape) for piece in pieces)
    lineage = hash(tuple(piece.lineage for piece in pieces)) % 2**64
    return Piece(None, Tiling.of(layout.mesh, (size,), partial=layout.partial), pieces[0].dtype, lineage)


def _parts(flat: Array | None, shapes: Iterable[tuple[int, ...]]) -> Iterator[Any]:
    start = 0
    for shape in shapes:
        yield None if flat is None else flat[start : (start := start + math.prod(shape))].reshape(shape)


def _reduce(bucket: list[Any]) -> None:
    pieces: list[Any] = [piece_of(leaf.grad) for leaf in bucket]
    flat, shapes = None, [np.shape(piece.array) for piece in pieces]
    if pieces[0].array is not None:
        flat = resolve(_joined(pieces)._replace(array=np.concatenate([p.array for p in pieces], axis=None))).array
    for leaf, piece, total in zip(bucket, pieces, _parts(flat, shapes), strict=True):
        leaf.grad = from_piece(piece._replace(array=total, tiling=piece.tiling.with_partial(())))


def _shards(bucket: list[Any]) -> tuple[Group, list[Box], list[list[Box]], list[int]]:
    """The ranks along the ZeRO axis, this rank's boxes of the whole leaves, and each rank's boxes and their size."""
    rank = get_rank()
    group = group_along(bucket[0].process_mesh, (bucket[0]._zero.axis,), rank)
    boxes = [[leaf._zero.split.box_of(peer) for leaf in bucket] for peer in group]
    counts = [sum(math.prod(box.shape) for box in row) for row in boxes]
    return group, [leaf._zero.declared.box_of(rank) for leaf in bucket], boxes, counts


def _scatter(bucket: list[Any]) -> None:
    pieces: list[Any] = [piece_of(leaf.grad) for leaf in bucket]
    flat, shapes = None, [np.shape(piece.array) for piece in pieces]
    if pieces[0].array is not None:
        group, wholes, boxes, counts = _shards(bucket)
        blocks = [p.array[b.within(whole)] for row in boxes for p, b, whole in zip(pieces, row, wholes, strict=True)]
        flat = reduce_scatter(np.concatenate(blocks, axis=None), counts, group, _joined(pieces))
        shapes = [box.shape for box in boxes[group.index(get_rank())]]
    for leaf, piece, total in zip(bucket, pieces, _parts(flat, shapes), strict=True):
        tiling = leaf._zero.split.with_partial({*piece.tiling.layout.partial} - {leaf._zero.axis})
        leaf.grad = from_piece(piece._replace(array=total, tiling=tiling))


def _gather(bucket: list[Any], pieces: list[Any]) -> None:
    arrays: list[Any] = [None] * len(pieces)
    if pieces[0].array is not None:
        group, wholes, boxes, counts = _shards(bucket)
        flat = all_gather(np.concatenate([p.array for p in pieces], axis=None), counts, group, _joined(pieces))
        blocks = _parts(flat, [box.shape for row in boxes for box in row])
        arrays = [np.empty(whole.shape, flat.dtype, like=flat) for whole in wholes]
        for row in boxes:
            for array, box, whole in zip(arrays, row, wholes, strict=True):
                array[box.within(whole)] = next(blocks)
    for leaf, piece, array in zip(bucket, pieces, arrays, strict=True):
        leaf._hold(piece._replace(array=array, tiling=leaf._zero.declared))
