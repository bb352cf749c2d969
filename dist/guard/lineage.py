"""Lineage ids: 64-bit names for how a distributed value was computed, equal on all ranks that run one program.

0 means "no mesh". Only a call that all ranks of a mesh must make may number a leaf. Any other, such as `zeros` or
`assign`, may be made by one rank alone, and names its result after the contents.
"""

import numpy as np

from shardwise.dist.guard.fingerprint import fingerprint, stable_hash
from shardwise.dist.guard.replicas import is_guarded
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Piece
from shardwise.dist.runtime.world import current_transport


def next_leaf(mesh: ProcessMesh | None) -> int:
    """A new lineage id, for a tensor that every rank of `mesh` is placing there now. With no mesh it is 0.

    Ids are counted by mesh, so work on one mesh does not renumber another's.
    """
    if mesh is None:
        return 0
    counts = current_transport.get().guard.leaf_counts
    counts[mesh] += 1
    return (stable_hash(repr(mesh)) + counts[mesh]) % 2**64


def blank_leaf(mesh: ProcessMesh | None) -> int:
    """The id of zeros, or of a tensor that has no values yet."""
    return int(mesh is not None)


def lineage_of_contents(piece: Piece) -> int:
    """The id of a value that is about to join a mesh. One that was on none is known by its fingerprint.

    That is not taken on a GPU, which would have to be waited for.
    """
    if piece.lineage or not isinstance(piece.array, np.ndarray) or not is_guarded():
        return piece.lineage or 1
    return fingerprint(piece.array) | 1
