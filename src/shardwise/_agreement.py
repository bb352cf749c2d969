"""Ranks compare what each of them places on a mesh, since all must pass the same."""

import zlib
from collections.abc import Sequence
from typing import Any

from shardwise.core._tensor import Tensor, piece_of, placeholder
from shardwise.dist.collectives import agree
from shardwise.dist.guard.meeting import fingerprint
from shardwise.dist.guard.settings import ENABLED
from shardwise.dist.layout import Piece, Tiling
from shardwise.dist.lineage import next_leaf
from shardwise.dist.mesh import ProcessMesh
from shardwise.dist.world import get_rank


def fingerprint_of(source: Tensor, mesh: ProcessMesh) -> int:
    """Of a value that is about to be placed. One that is not made yet is known by its first element."""
    if not ENABLED or mesh.size == 1 or source.is_dist():
        return 0
    if source._initializer is not None:
        source = source._initializer(placeholder(Tiling.of(None, (1,) * source.ndim), source.dtype))
    array: Any = piece_of(source).array
    return fingerprint(array)


def agree_on(call: str, mesh: ProcessMesh, placed: Sequence[Tensor], fingerprints: Sequence[int]) -> None:
    """The guard stops the job unless all ranks of `mesh` are here, with the same tensors and fingerprints."""
    for tensor in placed:
        if tensor.process_mesh == mesh:
            tensor._lineage = next_leaf(mesh)
    if ENABLED and mesh.size > 1 and mesh.contains(get_rank()):
        if len(placed) == 1:
            subject, purpose = Piece(None, placed[0]._tiling, placed[0].dtype), ""
        else:
            forms = zlib.crc32(" ".join(str(tensor._spec) for tensor in placed).encode())
            subject, purpose = None, f"of {len(placed)} tensors (shapes and placements {forms:08x})" if placed else ""
        agree(call, tuple(mesh.process_ids), subject, purpose, hash(tuple(fingerprints)) % 2**64)
