"""Moving rows between the tokens' side and the experts' side. Each direction is the other's gradient."""

from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.core import HALVES, Tensor, collective, piece_of, tiling_of
from shardwise.dist import Axes, Piece, Tiling, get_rank
from shardwise.kernels.ops import routing
from shardwise.plugins.moe.route import Route


@collective()
def dispatch(x: Tensor, route: Route) -> Piece:
    """[..., k, width] to the routed [rows, width]."""
    return _routed(piece_of(x, _with_width(route.choices, x.ndim - 1, x.shape[-1])), route)


@collective()
def combine(rows: Tensor, route: Route) -> Piece:
    """The routed [rows, width] back to [..., k, width], with zeros for the dropped choices."""
    piece = piece_of(rows, _with_width(route.rows, 1, rows.shape[-1]))
    tiling = _with_width(route.choices, len(route.choices.shape), rows.shape[-1], route.partial)
    return _returned(piece, route, tiling, routing.from_slots)


@collective()
def dispatch_copies(x: Tensor, route: Route) -> Piece:
    """[..., width] to the routed [rows, width], with a copy of each token for each of its choices."""
    piece = piece_of(x, _with_width(route.choices, x.ndim - 1, x.shape[-1]))
    return _routed(piece if piece.array is None else piece._replace(array=piece.array[..., None, :]), route)


def combine_sums(rows: Tensor, route: Route) -> Tensor:
    """The routed [rows, width] back to [..., width], as each token's sum. A partial sum stays one."""
    if rows.dtype in HALVES:
        return _combine_sums(rows.astype(np.float32), route).astype(rows.dtype)
    return _combine_sums(rows, route)


@collective()
def _combine_sums(rows: Tensor, route: Route) -> Piece:
    partial = tuple([axis for axis in tiling_of(rows).layout.partial if axis not in route.rows.layout.split_axes])
    piece = piece_of(rows, _with_width(route.rows, 1, rows.shape[-1], partial))
    tiling = _with_width(route.choices, len(route.choices.shape) - 1, rows.shape[-1], route.partial + partial)
    return _returned(piece, route, tiling, routing.sum_slots)


dispatch.grad(lambda grad, route: combine(grad, route))
combine.grad(lambda grad, route: dispatch(grad, route))
dispatch_copies.grad(lambda grad, route: combine_sums(grad, route))
_combine_sums.grad(lambda grad, route: dispatch_copies(grad, route))


def _routed(piece: Piece, route: Route) -> Piece:
    messages, width = route.messages, piece.tiling.shape[-1]
    tiling = _with_width(route.rows, 1, width)
    box = tiling.box_of(get_rank())
    if piece.array is None or box is None:
        return Piece(None, tiling, piece.dtype)
    rows = np.empty((messages.rows_sent, width) if route.travels else box.shape, piece.dtype, like=piece.array)
    routing.to_slots(piece.array, route.slots, rows)
    if route.travels:
        rows = messages.exchange(rows, piece, spare=route.slots.size - len(rows))
    elif len(rows) > messages.rows_sent:
        rows[messages.rows_sent :] = 0
    return Piece(rows, tiling, piece.dtype)


def _returned(piece: Piece, route: Route, tiling: Tiling, unsort: Any) -> Piece:
    box = tiling.box_of(get_rank())
    if piece.array is None or box is None:
        return Piece(None, tiling, piece.dtype)
    returned = np.empty(box.shape, piece.dtype, like=piece.array)
    unsort(route.messages.reversed().exchange(piece.array, piece), route.slots, returned)
    return Piece(returned, tiling, piece.dtype)


@lru_cache(maxsize=128)
def _with_width(tiling: Tiling, ndim: int, width: int, partial: Axes = ()) -> Tiling:
    """The first `ndim` dimensions of `tiling`, and then one of `width`, whole."""
    layout, offsets = tiling.layout, tiling.offsets and (*tiling.offsets[:ndim], None)
    splits = (*layout.splits[:ndim], ())
    return Tiling.of(layout.mesh, (*tiling.shape[:ndim], width), splits, partial, offsets, layout.per_rank)
