"""Resolving the pending sums of many gradients in few collectives."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardwise.core._pool import pooled
from shardwise.core._tensor import Tensor, from_piece, piece_of
from shardwise.dist.layout import Piece, Tiling, ways
from shardwise.dist.reshard import resolve

BUCKET_BYTES = 32 * 2**20


def reduce_gradients(leaves: Iterable[Tensor]) -> None:
    """Leave no `.grad` Partial. Communicates: every rank must pass the same leaves in the same order."""
    alike: dict[Any, list[Tensor]] = {}
    for leaf in leaves:
        if leaf.grad is not None and (layout := leaf.grad._spec.layout).partial:
            if ways(layout, layout.partial) == 1:
                leaf.grad = leaf.grad._moved(leaf.grad._tiling.with_partial(()))
            else:
                alike.setdefault((layout.mesh, layout.partial, leaf.dtype), []).append(leaf)
    with pooled():
        for group in alike.values():
            for bucket in _buckets(group):
                _reduce(bucket)


def _buckets(leaves: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    filled = 0
    for leaf in leaves:
        # Ranks must agree on where buckets end, so this counts an even share and not the local piece.
        layout = leaf._spec.layout
        nbytes = leaf.size * leaf.dtype.itemsize // ways(layout, layout.split_axes)
        if bucket and filled + nbytes > BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        bucket.append(leaf)
        filled += nbytes
    yield bucket


def _reduce(bucket: list[Tensor]) -> None:
    pieces = [piece_of(leaf.grad) for leaf in bucket if leaf.grad is not None]
    arrays = [piece.array for piece in pieces if piece.array is not None]
    layout = pieces[0].tiling.layout
    tiling = Tiling.of(layout.mesh, (sum(leaf.size for leaf in bucket),), partial=layout.partial)
    lineage = hash(tuple(piece.lineage for piece in pieces)) % 2**64
    flat = resolve(Piece(np.concatenate(arrays, axis=None) if arrays else None, tiling, pieces[0].dtype, lineage)).array
    start = 0
    for leaf, piece in zip(bucket, pieces, strict=True):
        total = None
        if flat is not None and piece.array is not None:
            total = flat[start : start + piece.array.size].reshape(piece.array.shape)
            start += total.size
        leaf.grad = from_piece(Piece(total, piece.tiling.with_partial(()), piece.dtype, piece.lineage))
