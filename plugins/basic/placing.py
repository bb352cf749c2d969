"""Changing where a tensor's values are, differentiably."""

from typing import Any

import numpy as np

from shardwise.core import (
    Factors,
    Meta,
    Tensor,
    collective,
    composite,
    is_float,
    op,
    ops,
    piece_of,
    piece_on,
    placeholder,
    tiling_of,
)
from shardwise.dist import (
    Partial,
    Piece,
    ProcessMesh,
    Shard,
    Tiling,
    coordinate_of,
    gather_shapes,
    get_rank,
    joined,
    next_leaf,
    per_axis,
    require_equal_replicas,
    require_usable,
    resolve,
    ways,
)


@collective()
def reshard(x: Tensor, mesh: ProcessMesh, placements: Any) -> Piece:
    """The same global value under new placements. Every rank of the old mesh and the new must call it."""
    if tiling_of(x).layout.per_rank:
        raise ValueError("a per-rank tensor is not one global value; join the local shards with dtensor_from_local")
    return piece_of(x, Tiling.placed(require_usable(mesh), x.shape, placements, x.dtype), rounded=False)


reshard.grad(lambda grad: grad)  # the engine takes each gradient to the layout of its value


@collective()
def reshard_to(x: Tensor, tiling: Tiling) -> Piece:
    """`reshard`, to a `Tiling`. Unlike placements, that can give the shard offsets, and the order of mesh axes."""
    if tiling.shape != x.shape:
        raise ValueError(f"the tiling is for the shape {tiling.shape}; make one for the shape of x")
    return piece_of(x, tiling, rounded=False)


reshard_to.grad(lambda grad: grad)


@collective(samples=[((5, 3), "cpu")])
def _to_device(x: Tensor, device: str) -> Piece:
    return piece_on(piece_of(x, rounded=False), device)


_to_device.grad(lambda grad: grad)  # the engine takes each gradient to the device of its value, too


@composite(samples=[((5, 3),)])
def _unshard(x: Tensor) -> Tensor:
    """The whole value, with no mesh."""
    if x.process_mesh is not None and not x.process_mesh.contains(get_rank()):
        raise ValueError(f"rank {get_rank()} is outside {x.process_mesh}; reshard to a mesh that has it")
    return reshard_to(x, Tiling.of(None, x.shape))


@collective()
def to_local(x: Tensor) -> Piece:
    """This rank's local shard, with no mesh. It communicates nothing."""
    array = piece_of(x).array
    if array is None:
        raise ValueError(f"rank {get_rank()} is outside {x.process_mesh}, so it holds no shard")
    return Piece(array, Tiling.of(None, array.shape, per_rank=True), x.dtype)


@to_local.grad
def _(grad: Tensor, x: Tiling) -> Tensor:
    # Ranks that read the same replica each add their own use of it.
    return _to_local_grad(grad, x.with_partial(x.layout.replicated_axes))


@collective()
def dtensor_from_local(local: Tensor, mesh: ProcessMesh, placements: Any) -> Piece:
    """The tensor of which `local` is this rank's shard. The mesh's ranks exchange shapes, so shards may be uneven."""
    if local.is_dist():
        raise ValueError("the tensor already has a mesh; use reshard")
    if not require_usable(mesh).contains(get_rank()):
        raise ValueError(f"rank {get_rank()} is outside the mesh, so it has no shard; only the mesh's ranks may call")
    placements = per_axis(mesh, placements)
    piece: Any = piece_of(local)
    shapes = gather_shapes(piece.array, mesh)
    layout = Tiling.placed(mesh, local.shape, placements, local.dtype).layout
    piece = piece._replace(tiling=joined(shapes, layout, local.dtype), lineage=next_leaf(mesh))
    for axis, placement in enumerate(placements):
        if isinstance(placement, Partial) and placement.reduce_type() != "sum":
            piece = _reduced(piece, axis, placement.reduce_type(), local.requires_grad)
    declared = [axis for axis, placement in enumerate(placements) if isinstance(placement, Partial)]
    require_equal_replicas("dtensor_from_local", [piece._replace(tiling=piece.tiling.with_partial(declared))])
    return piece


@dtensor_from_local.grad
def _(grad: Tensor, out: Tiling) -> Tensor:
    return _gradient_of_shard(grad, out)


def _reduced(piece: Piece, axis: int, how: str, requires_grad: bool) -> Piece:
    """`piece`, combined along `axis` by a reduction that, unlike a sum, cannot be put off."""
    if requires_grad:
        raise ValueError(f"Partial({how!r}) has no gradient; detach the tensor, or use Partial()")
    if (how == "avg" and not is_float(piece.dtype)) or (how in ("any", "all") and piece.dtype.kind != "b"):
        raise TypeError(f"Partial({how!r}) needs {'floats' if how == 'avg' else 'booleans'}")
    if how != "avg" and piece.tiling.layout.partial:
        raise ValueError(f"Partial({how!r}) and a partial sum would depend on their order; reduce one first")
    array = resolve(piece._replace(tiling=piece.tiling.with_partial([axis])), "sum" if how == "avg" else how).array
    if how == "avg" and array is not None:
        array = np.divide(array, ways(piece.tiling.layout, [axis]), out=np.empty_like(array), casting="unsafe")
    return piece._replace(array=array)


@collective()
def from_local(local: Tensor, tiling: Tiling) -> Piece:
    """`dtensor_from_local` where every rank knows the result's `Tiling`, so that no shapes are exchanged."""
    box = tiling.box_of(get_rank())
    if local.is_dist() or box is None or box.shape != local.shape:
        held = "nothing" if box is None else f"the shape {box.shape}"
        raise ValueError(f"local must have no mesh and be what the tiling gives rank {get_rank()}, which is {held}")
    return _as_shard(local, tiling, "from_local")


@collective()
def _to_local_grad(local: Tensor, tiling: Tiling) -> Piece:
    return _as_shard(local, tiling, "the gradient of to_local")


def _as_shard(local: Tensor, tiling: Tiling, call: str) -> Piece:
    """If replicas differ, the error blames `call`."""
    piece = Piece(piece_of(local).array, tiling, local.dtype, next_leaf(tiling.layout.mesh))
    require_equal_replicas(call, [piece])
    return piece


def _gradient_of_shard(grad: Tensor, tiling: Tiling) -> Tensor:
    """This rank's share of the gradient of a tensor made from local shards. Of replicas, the first takes all of it."""
    local = to_local(reshard_to(grad, tiling.with_partial(())))
    here = coordinate_of(tiling.layout.mesh, get_rank()) or ()
    return ops.where(all(here[axis] == 0 for axis in tiling.layout.replicated_axes), local, 0)


from_local.grad(_gradient_of_shard)
_to_local_grad.grad(_gradient_of_shard)


@op(spmd=Factors("..., * -> ..."), samples=[((5, 3), [(4,), (2, 2)])])
def _depend(x: Meta, unused: list[Meta]) -> Meta:
    """`x`, from which backward also reaches each of `unused`, with zeros."""
    return x


_depend.view(lambda x, unused: x)
_depend.grad(lambda grad: grad, of="x")


@_depend.grad(of="unused")
def _(grad: Tensor, unused: list[Tiling]) -> list[Tensor]:
    return [placeholder(tiling.with_partial(()), grad.dtype, device=grad.device) for tiling in unused]


@composite(samples=[((5, 3),), ((),)])
def _resharded(x: Tensor) -> Tensor:
    mesh = x.process_mesh
    if mesh is None:
        return x
    return reshard(x, mesh, [Partial() if axis % 2 or not x.ndim else Shard(-1) for axis in range(mesh.ndim)])


@composite(samples=[((5, 3),), ((),)])
def _through_local_shards(x: Tensor) -> Tensor:
    if x.process_mesh is None:
        return x
    return dtensor_from_local(to_local(reshard(x, x.process_mesh, x.placements)), x.process_mesh, x.placements)


@composite(samples=[((5, 3),), ((),)])
def _through_tilings(x: Tensor) -> Tensor:
    if x.process_mesh is None:
        return x
    tiling = tiling_of(_resharded(x.detach()))
    return from_local(to_local(reshard_to(x, tiling)), tiling)


reshard.checked_through = _resharded
to_local.checked_through = dtensor_from_local.checked_through = _through_local_shards
reshard_to.checked_through = from_local.checked_through = _through_tilings

OPS = [reshard, reshard_to, to_local, dtensor_from_local, from_local, _unshard, _to_device, _depend]
