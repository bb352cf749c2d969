"""Changing where a tensor's values are, differentiably."""

import itertools
from typing import Any

import numpy as np

from shardwise.core import ALL_DTYPES, MAX_DIMS, Meta, Tensor, collective, ops, piece_of, tiling_of
from shardwise.dist import collectives
from shardwise.dist.layout import Piece, Tiling, ways
from shardwise.dist.mesh import ProcessMesh, coordinate_of, group_along
from shardwise.dist.placements import Partial, Placement, per_axis
from shardwise.dist.reshard import resolve
from shardwise.dist.world import get_rank, require_usable


@collective()
def reshard(x: Tensor, mesh: ProcessMesh, placements: Any) -> Piece:
    """The same global value under new placements. Every rank of the old mesh and the new must call it."""
    if tiling_of(x).layout.per_rank:
        raise ValueError("a per-rank tensor is not one global value; join the ranks' pieces with dtensor_from_local")
    return piece_of(x, Tiling.placed(require_usable(mesh), x.shape, placements, x.dtype))


reshard.grad(lambda grad: grad)  # the engine takes each gradient to the layout of its value


@collective()
def retile(x: Tensor, tiling: Tiling) -> Piece:
    """`reshard`, to a tiling that placements may be unable to spell."""
    return piece_of(x, tiling)


retile.grad(lambda grad: grad)


@collective()
def to_local(x: Tensor) -> Piece:
    """This rank's piece, with no mesh. It communicates nothing."""
    array = piece_of(x).array
    if array is None:
        raise ValueError(f"rank {get_rank()} is outside {x.process_mesh}, so it holds no piece")
    return Piece(array, Tiling.of(None, array.shape, per_rank=True), x.dtype)


@to_local.grad
def _(grad: Tensor, x: Tiling) -> Tensor:
    # Ranks that read the same replica each add their own use of it.
    return _as_piece(grad, x.with_partial(x.layout.replicated_axes))


@collective()
def dtensor_from_local(local: Tensor, mesh: ProcessMesh, placements: Any) -> Piece:
    """The tensor of which `local` is this rank's piece. The mesh's ranks exchange shapes, so pieces may be uneven."""
    if local.is_dist():
        raise ValueError("the tensor already has a mesh; use reshard")
    if not require_usable(mesh).contains(get_rank()):
        raise ValueError(f"rank {get_rank()} is outside the mesh, so it has no piece; only the mesh's ranks may call")
    placements = per_axis(mesh, placements)
    piece = piece_of(local)._replace(tiling=_joined(local, mesh, placements))
    for axis, placement in enumerate(placements):
        if isinstance(placement, Partial) and placement.reduce_type() != "sum":
            piece = _resolved(piece, axis, placement.reduce_type(), local.requires_grad)
    return piece


@dtensor_from_local.grad
def _(grad: Tensor, out: Tiling) -> Tensor:
    return _gradient_of_piece(grad, out)


def _joined(local: Tensor, mesh: ProcessMesh, placements: list[Placement]) -> Tiling:
    """The tiling that the ranks' pieces make up. All ranks see all shapes, so all of them reject a misfit."""
    header = np.full(MAX_DIMS + 1, -1)
    header[: local.ndim + 1] = [ALL_DTYPES.index(local.dtype), *local.shape]
    gathered = collectives.all_gather(header, [header.size] * mesh.size, tuple(mesh.process_ids), piece_of(local))
    found = {
        rank: Meta(tuple(row[1:][row[1:] >= 0]), ALL_DTYPES[row[0]])
        for rank, row in zip(mesh.process_ids, gathered.reshape(mesh.size, -1), strict=True)
    }
    misfit = ValueError(f"the ranks' pieces do not form one tensor: {', '.join(map(str, found.values()))}")
    if len({(meta.ndim, meta.dtype) for meta in found.values()}) > 1:
        raise misfit
    layout = Tiling.placed(mesh, local.shape, placements, local.dtype).layout
    lines = [group_along(mesh, axes, mesh.process_ids[0]) for axes in layout.splits]
    edges = [
        tuple(itertools.accumulate((found[rank].shape[dim] for rank in line), initial=0))
        for dim, line in enumerate(lines)
    ]
    shape = tuple(along[-1] for along in edges)
    regular = Tiling(layout, shape)
    cuts = [None if along == regular.edges(dim) else along for dim, along in enumerate(edges)]
    tiling = Tiling.of(mesh, shape, layout.splits, layout.partial, cuts)
    if any(tiling.box(coordinate_of(mesh, rank) or ()).shape != meta.shape for rank, meta in found.items()):
        raise misfit
    return tiling


def _resolved(piece: Piece, axis: int, how: str, requires_grad: bool) -> Piece:
    """`piece`, combined along `axis` by a reduction that cannot stay pending."""
    if requires_grad:
        raise ValueError(f"Partial({how!r}) has no gradient; detach the tensor, or use Partial()")
    if (how == "avg" and piece.dtype.kind != "f") or (how in ("any", "all") and piece.dtype.kind != "b"):
        raise TypeError(f"Partial({how!r}) needs {'floats' if how == 'avg' else 'booleans'}")
    if how != "avg" and piece.tiling.layout.partial:
        raise ValueError(f"Partial({how!r}) and a pending sum would depend on their order; resolve one first")
    array = resolve(piece._replace(tiling=piece.tiling.with_partial([axis])), "sum" if how == "avg" else how).array
    if how == "avg" and array is not None:
        array = np.asarray(array / ways(piece.tiling.layout, [axis]))
    return piece._replace(array=array)


@collective()
def _as_piece(local: Tensor, tiling: Tiling) -> Piece:
    return Piece(piece_of(local).array, tiling, local.dtype)


_as_piece.grad(lambda grad, tiling: _gradient_of_piece(grad, tiling))


def _gradient_of_piece(grad: Tensor, tiling: Tiling) -> Tensor:
    """This rank's share of the gradient of a tensor made from pieces. Of replicas, the first takes all of it."""
    local = to_local(retile(grad, tiling.with_partial(())))
    here = coordinate_of(tiling.layout.mesh, get_rank()) or ()
    return ops.where(all(here[axis] == 0 for axis in tiling.layout.replicated_axes), local, 0)


OPS = [reshard, to_local, dtensor_from_local]
