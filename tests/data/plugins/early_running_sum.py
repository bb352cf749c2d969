"""The collective op of the first manual, word for word. It must keep working, so never update it."""

import shardwise as sw
from shardwise.core import piece_of, tiling_of
from shardwise.dist import Piece, all_gather, group_along


@sw.collective(samples=[((7,),)])
def running_sum(x: sw.Tensor) -> Piece:
    piece = piece_of(x, tiling_of(x).with_partial(()))
    if piece.array is None:
        return piece
    layout, rank = piece.tiling.layout, sw.get_rank()
    group = group_along(layout.mesh, layout.splits[0], rank)
    totals = all_gather(piece.array.sum(keepdims=True), [1] * len(group), group, piece)
    return piece._replace(array=piece.array.cumsum() + totals[: group.index(rank)].sum())
