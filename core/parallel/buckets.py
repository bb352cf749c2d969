"""One collective for many tensors. Every rank must pass the same ones in the same order.

Each function begins its collective, and returns the function that waits for it and gives the results. In the
`background`, the rank may compute in between.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.core.tensor._pool import pooled
from shardwise.core.tensor.dtypes import DType
from shardwise.dist.comm.collectives import Pending, all_gather, all_reduce, reduce_scatter
from shardwise.dist.layout.mesh import Group, group_along
from shardwise.dist.layout.tiling import Array, Piece, Tiling, ways
from shardwise.dist.reshard.precision import cast
from shardwise.dist.runtime.world import get_rank

if TYPE_CHECKING:
    from shardwise.core.parallel.zero import ZeroSpec

BUCKET_BYTES = 32 * 2**20
ALONE_BYTES = 2**20  # a tensor this large has a collective of its own, which costs less than copying it into a bucket
_SMALLEST_BUCKET_BYTES = 2**18
_BUCKETS_IN_A_PASS = 32

Results = Callable[[], list[Piece]]


def share_of(tiling: Tiling, dtype: DType) -> int:
    """The bytes of an even share. Ranks must agree on where buckets end, so they cannot count their own shards."""
    return math.prod(tiling.shape) * dtype.itemsize // ways(tiling.layout, tiling.layout.split_axes)


def is_full(filled: int, nbytes: int, limit: int) -> bool:
    """Whether to send a bucket before `nbytes` more. A bias joins its weight, unless that is too large to copy."""
    return filled + nbytes > limit and (8 * filled > limit or nbytes > 4 * limit)


def size_within_a_pass(total_bytes: int) -> int:
    """Of the buckets that forward or backward sends. A few are held at once, and nothing hides the first or last."""
    return min(max(total_bytes // _BUCKETS_IN_A_PASS, _SMALLEST_BUCKET_BYTES), BUCKET_BYTES)


def reduce(terms: Sequence[Any], background: bool = False) -> Results:
    """All-reduce pieces that are partial along the same axes."""
    flat, pending, subject = None, Pending(), _joined(terms)
    if terms[0].array is not None:
        group = group_along(subject.tiling.layout.mesh, subject.tiling.layout.partial, get_rank())
        with pooled():
            flat = _flat([term.array for term in terms])
            flat = all_reduce(flat, group, subject, pending=pending if background else None)
    totals = [term._replace(array=None, tiling=term.tiling.with_partial(())) for term in terms]
    return _parts_of(flat, pending, totals)


def scatter(terms: Sequence[Any], zeros: Sequence["ZeroSpec"], background: bool = False) -> Results:
    """Reduce-scatter pieces that lie as declared, and are partial along the ZeRO axis."""
    flat, pending = None, Pending()
    if terms[0].array is not None:
        group, indices, counts = _shards(zeros)
        blocks = (term.array[index] for row in indices for term, index in zip(terms, row, strict=True))
        with pooled():
            flat = terms[0].array if _is_in_order(zeros) else _flat(list(blocks))
            flat = reduce_scatter(flat, counts, group, _joined(terms), pending=pending if background else None)
    totals = [
        term._replace(array=None, tiling=zero.split.with_partial({*term.tiling.layout.partial} - {zero.axis}))
        for term, zero in zip(terms, zeros, strict=True)
    ]
    return _parts_of(flat, pending, totals)


def gather(shards: Sequence[Any], zeros: Sequence["ZeroSpec"], background: bool = False) -> Results:
    """All-gather pieces that ZeRO has split."""
    gathered = [shard._replace(array=None, tiling=zero.declared) for shard, zero in zip(shards, zeros, strict=True)]
    if shards[0].array is None:
        return lambda: gathered
    (group, indices, counts), pending = _shards(zeros), Pending()
    with pooled():
        own = _flat([shard.array for shard in shards])
        flat = all_gather(own, counts, group, _joined(shards), pending=pending if background else None)
    if _is_in_order(zeros):
        return _parts_of(flat, pending, gathered)

    def results() -> list[Piece]:
        pending.wait()
        with pooled():
            arrays = [np.empty(shape, flat.dtype, like=flat) for shape in _local_shapes(gathered)]
        blocks = [array[index] for row in indices for array, index in zip(arrays, row, strict=True)]
        for block, values in zip(blocks, _split(flat, [block.shape for block in blocks]), strict=True):
            block[...] = values
        return [piece._replace(array=array) for piece, array in zip(gathered, arrays, strict=True)]

    return results


def _joined(pieces: Sequence[Piece]) -> Piece:
    """What the guard and a trace call the pieces of a bucket."""
    layout, size = pieces[0].tiling.layout, sum(math.prod(piece.tiling.shape) for piece in pieces)
    lineage = hash(tuple(piece.lineage for piece in pieces)) % 2**64
    return Piece(None, Tiling.of(layout.mesh, (size,), partial=layout.partial), pieces[0].dtype, lineage)


def _flat(arrays: list[Array]) -> Array:
    return arrays[0].ravel() if len(arrays) == 1 else np.concatenate(arrays, axis=None)


def _split(flat: Array, shapes: Iterable[tuple[int, ...]]) -> Iterator[Array]:
    start = 0
    for shape in shapes:
        yield flat[start : (start := start + math.prod(shape))].reshape(shape)


def _parts_of(flat: Array | None, pending: Pending, pieces: list[Piece]) -> Results:
    """The results, if `flat` will hold this rank's block of one piece after another."""

    def results() -> list[Piece]:
        pending.wait()
        if flat is None:
            return pieces
        arrays = _split(cast(flat, pieces[0].dtype), _local_shapes(pieces))
        return [piece._replace(array=array) for piece, array in zip(pieces, arrays, strict=True)]

    return results


def _local_shapes(pieces: list[Piece]) -> list[Any]:
    return [box and box.shape for box in (piece.tiling.box_of(get_rank()) for piece in pieces)]


def _shards(zeros: Sequence["ZeroSpec"]) -> tuple[Group, list[list[Any]], list[int]]:
    """The ranks along the ZeRO axis; the indices of each one's shards in this rank's declared blocks; their size."""
    return _shards_of(tuple((zero.declared, zero.split) for zero in zeros), zeros[0].axis, get_rank())


@lru_cache(maxsize=256)
def _shards_of(tilings: tuple[Any, ...], axis: int, rank: int) -> tuple[Group, list[list[Any]], list[int]]:
    group, wholes = group_along(tilings[0][0].layout.mesh, (axis,), rank), [whole.box_of(rank) for whole, _ in tilings]
    boxes = [[split.box_of(peer) for _, split in tilings] for peer in group]
    indices = [[box.within(whole) for box, whole in zip(row, wholes, strict=True)] for row in boxes]
    return group, indices, [sum(math.prod(box.shape) for box in row) for row in boxes]


def _is_in_order(zeros: Sequence["ZeroSpec"]) -> bool:
    """Whether the ranks' shards, one after another, are the declared block as it lies in memory."""
    return len(zeros) == 1 and zeros[0].split.layout.splits[0] == (zeros[0].axis,)
