"""Ranks compare what they place on a mesh, and what a step has made of it, since all must have the same."""

import zlib
from collections.abc import Sequence

from shardwise.core.tensor._tensor import Tensor, piece_of, placeholder
from shardwise.core.tensor.sparse import SelectedRows
from shardwise.dist.comm.collectives import agree
from shardwise.dist.guard.lineage import next_leaf
from shardwise.dist.guard.replicas import is_guarded, require_equal_replicas
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Piece, Tiling
from shardwise.dist.runtime.world import get_rank


def fingerprint_of(source: Tensor, mesh: ProcessMesh) -> int:
    """Of a value that is about to be placed. One that is not made yet is known by its first element."""
    if not is_guarded() or mesh.size == 1:
        return 0
    if source.is_dist():  # ranks outside its mesh need not know how it was made
        return source._lineage if source.process_mesh == mesh else 0
    if source._initializer is not None:
        source = source._initializer(placeholder(Tiling.of(None, (1,) * source.ndim), source.dtype))
    return source._fingerprint()


def agree_on(call: str, mesh: ProcessMesh, placed: Sequence[Tensor], fingerprints: Sequence[int]) -> None:
    """The guard stops the job unless all ranks of `mesh` are here, with the same tensors and fingerprints."""
    for tensor in placed:
        if tensor.process_mesh == mesh:
            tensor._lineage = next_leaf(mesh)
    if is_guarded() and mesh.size > 1 and mesh.contains(get_rank()):
        if len(placed) == 1:
            subject, purpose, forms = Piece(None, placed[0]._tiling, placed[0].dtype), "", 0
        else:
            forms = zlib.crc32(" ".join(str(tensor._spec) for tensor in placed).encode())
            subject, purpose = None, f"of {len(placed)} tensors" if placed else ""
        agree(call, tuple(mesh.process_ids), subject, purpose, hash(tuple(fingerprints)) % 2**64, sizes=(forms,))


def agree_after_step(call: str, parameters: Sequence[Tensor]) -> None:
    """The guard stops the job unless each mesh's ranks have updated the same parameters, and their replicas are equal.

    A model that is replicated, and fed tensors with no mesh, would otherwise train without a single collective.
    """
    if not is_guarded():
        return
    updates: dict[ProcessMesh, list[int]] = {}
    changed: list[Tensor] = []
    for position, parameter in enumerate(parameters):
        mesh, grad = parameter.process_mesh, parameter.grad
        if mesh is None or mesh.size == 1 or not mesh.contains(get_rank()):
            continue
        updated = updates.setdefault(mesh, [])
        if isinstance(grad, SelectedRows):  # whose step must not cost more for a larger table
            updated += [position, parameter._lineage, grad.rows._identity()]
            changed += [grad.rows, grad.value]
        elif grad is not None:
            updated += [position, parameter._lineage]
            changed.append(parameter)
    for mesh, updated in updates.items():
        subject = Piece(None, Tiling.of(None, ()), parameters[0].dtype, hash(tuple(updated)) % 2**64 | 1)
        agree(call, tuple(mesh.process_ids), subject)
    require_equal_replicas(call, map(piece_of, changed))
