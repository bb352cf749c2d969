"""Combining a number from each gradient, when the parameters may be on different meshes."""

from collections.abc import Sequence

from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Tiling
from shardwise.dist.runtime.world import ranks_of


def homes_of(leaves: Sequence[Tensor]) -> list[ProcessMesh | None]:
    """The meshes that take part. They follow from the parameters, since a rank outside one may lack its gradients."""
    known = [leaf if leaf.grad is None else leaf.grad for leaf in leaves if leaf.grad is not None or leaf.is_dist()]
    return list(dict.fromkeys(value.process_mesh for value in known))


def spanning(meshes: Sequence[ProcessMesh | None]) -> ProcessMesh | None:
    """A mesh of every rank that holds one of the gradients. Those with no mesh are on all ranks."""
    return meshes[0] if len(meshes) == 1 else ProcessMesh(ranks_of(*meshes))


def on(mesh: ProcessMesh | None, number: Tensor) -> Tensor:
    return number if number.process_mesh == mesh else from_piece(piece_of(number, Tiling.of(mesh, number.shape)))
