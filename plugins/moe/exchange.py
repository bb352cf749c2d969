"""Moving rows between the tokens' side and the experts' side. Each direction is the other's gradient."""

from functools import lru_cache

import numpy as np

from shardwise.core import Tensor, collective, piece_of
from shardwise.dist import Array, Piece, Tiling, all_to_all, get_rank
from shardwise.kernels.cpu import routing
from shardwise.plugins.moe.route import Route, Spans


@collective()
def dispatch(x: Tensor, route: Route) -> Piece:
    """[..., k, width] to the routed [rows, width]. If all choices of a token share a row, k may be 1."""
    piece = piece_of(x, _extended(route.choices, x.shape))
    tiling = _extended(route.rows, route.rows.shape + x.shape[-1:])
    if piece.array is None:
        return Piece(None, tiling, x.dtype)
    outgoing = np.empty((route.slots.size, x.shape[-1]), x.dtype)
    routing.to_slots(piece.array, route.slots, outgoing)
    return Piece(_exchanged(outgoing, route.token_spans, route.expert_spans, route, piece), tiling, x.dtype)


@collective()
def combine(rows: Tensor, route: Route) -> Piece:
    """The routed [rows, width] back to [..., k, width]."""
    piece = piece_of(rows, _extended(route.rows, rows.shape))
    tiling = _extended(route.choices, route.choices.shape + rows.shape[-1:])
    box = tiling.box_of(get_rank())
    if piece.array is None or box is None:
        return Piece(None, tiling, rows.dtype)
    returned = np.empty(box.shape, rows.dtype)
    routing.from_slots(
        _exchanged(piece.array, route.expert_spans, route.token_spans, route, piece), route.slots, returned
    )
    return Piece(returned, tiling, rows.dtype)


dispatch.grad(lambda grad, route: combine(grad, route))
combine.grad(lambda grad, route: dispatch(grad, route))


def _exchanged(outgoing: Array, sends: Spans, receives: Spans, route: Route, subject: Piece) -> Array:
    """One message for each (expert, rank), which lands in its final place, so nothing is sorted twice."""
    if len(route.group) == 1:
        return outgoing
    incoming = np.empty((receives[-1][1].stop if receives else 0, outgoing.shape[1]), outgoing.dtype)
    all_to_all(
        [(peer, outgoing[span]) for peer, span in sends],
        [(peer, incoming[span]) for peer, span in receives],
        route.group,
        subject,
    )
    return incoming


@lru_cache(maxsize=64)
def _extended(tiling: Tiling, shape: tuple[int, ...]) -> Tiling:
    """The same splits for `shape`, which has one more dimension, whole."""
    layout = tiling.layout
    return Tiling.of(
        layout.mesh, shape, (*layout.splits, ()), (), tiling.cuts and (*tiling.cuts, None), layout.per_rank
    )
