"""Moving rows between the tokens' side and the experts' side. Each direction is the other's gradient."""

from functools import lru_cache

import numpy as np

from shardwise.core import Tensor, collective, piece_of
from shardwise.dist import Piece, Tiling, get_rank
from shardwise.kernels.ops import routing
from shardwise.plugins.moe.route import Route


@collective()
def dispatch(x: Tensor, route: Route) -> Piece:
    """[..., k, width] to the routed [rows, width]. If all choices of a token share a row, k may be 1."""
    piece = piece_of(x, _extended(route.choices, x.shape))
    tiling = _extended(route.rows, route.rows.shape + x.shape[-1:])
    if piece.array is None:
        return Piece(None, tiling, x.dtype)
    outgoing = np.empty((route.messages.rows_sent, x.shape[-1]), x.dtype, like=piece.array)
    routing.to_slots(piece.array, route.slots, outgoing)
    return Piece(route.messages.exchange(outgoing, piece, spare=route.slots.size - len(outgoing)), tiling, x.dtype)


@collective()
def combine(rows: Tensor, route: Route) -> Piece:
    """The routed [rows, width] back to [..., k, width], with zeros for the dropped choices."""
    piece = piece_of(rows, _extended(route.rows, rows.shape))
    tiling = _extended(route.choices, route.choices.shape + rows.shape[-1:])
    box = tiling.box_of(get_rank())
    if piece.array is None or box is None:
        return Piece(None, tiling, rows.dtype)
    returned = np.empty(box.shape, rows.dtype, like=piece.array)
    routing.from_slots(route.messages.reversed().exchange(piece.array, piece), route.slots, returned)
    return Piece(returned, tiling, rows.dtype)


dispatch.grad(lambda grad, route: combine(grad, route))
combine.grad(lambda grad, route: dispatch(grad, route))


@lru_cache(maxsize=64)
def _extended(tiling: Tiling, shape: tuple[int, ...]) -> Tiling:
    """The same splits for `shape`, which has one more dimension, whole."""
    layout = tiling.layout
    return Tiling.of(
        layout.mesh, shape, (*layout.splits, ()), (), tiling.offsets and (*tiling.offsets, None), layout.per_rank
    )
