"""Lineage ids: 64-bit names for how a distributed value was computed, equal on all ranks that run one program."""

from shardwise.dist.mesh import ProcessMesh
from shardwise.dist.naming import of_name
from shardwise.dist.world import current_transport


def next_leaf(mesh: ProcessMesh | None) -> int:
    """The id of a tensor just placed. Counting by mesh keeps work on one mesh from renumbering another's."""
    if mesh is None:
        return 0
    leaves = current_transport.get().leaves
    leaves[mesh] += 1
    return (of_name(repr(mesh)) + leaves[mesh]) % 2**64
