"""Running sums. Along a split dimension the ranks exchange only their totals."""

import numpy as np

from shardwise.core import Meta, Tensor, collective, composite, op, piece_of, tiling_of
from shardwise.dist import Piece, all_gather, get_rank, group_along
from shardwise.kernels import Array
from shardwise.kernels.ops import reduce
from shardwise.kernels.runtime.devices import backend
from shardwise.plugins.axes import along, one_axis
from shardwise.plugins.basic.reductions import total_dtype


@op(spmd=lambda x, axis, backwards: along(x, axis, linear="x"), samples=[((5, 3), 0, False), ((3, 5), 1, True)])
def _running_sum(x: Meta, axis: int, backwards: bool) -> Meta:
    return Meta(x.shape, total_dtype(x.dtype))


@_running_sum.kernel("cpu cuda", strided=True)
def _(x: Array, axis: int, backwards: bool, out: Array) -> None:
    reduce.running(x, axis, backwards, 0, out)


@collective()
def _running_sum_across(x: Tensor, axis: int, backwards: bool) -> Piece:
    piece, dtype = piece_of(x, tiling_of(x).with_partial(())), total_dtype(x.dtype)
    if piece.array is None:
        return Piece(None, piece.tiling, dtype)
    group = group_along(x.process_mesh, piece.tiling.layout.splits[axis], get_rank())
    place, out = group.index(get_rank()), np.empty(piece.array.shape, dtype, like=piece.array)
    with np.errstate(all="ignore"):
        own = piece.array.sum(axis, backend(out).reduce.accumulator(dtype), keepdims=True)
        totals = all_gather(own, [own.size] * len(group), group, piece).reshape(len(group), *own.shape)
        reduce.running(piece.array, axis, backwards, (totals[place + 1 :] if backwards else totals[:place]).sum(0), out)
    return Piece(out, piece.tiling, dtype)


_running_sum.when_split(lambda x, axis, backwards: _running_sum_across(x, axis, backwards))
for _form in (_running_sum, _running_sum_across):
    _form.grad(lambda grad, axis, backwards: _running_sum(grad, axis, not backwards))


@composite(samples=[((5, 3),), ((5, 3), -1)])
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """The sums up to and including each entry along `axis`, by default of the flattened tensor."""
    return _running_sum(x.flatten(), 0, False) if axis is None else _running_sum(x, one_axis(axis, x.ndim), False)


cumsum.autocast(widens="x")

OPS = [cumsum, _running_sum]
