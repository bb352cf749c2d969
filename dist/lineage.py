"""Lineage ids: 64-bit names for how a distributed value was computed, equal on all ranks that run one program."""

import hashlib
from functools import lru_cache

from shardwise.dist.mesh import ProcessMesh
from shardwise.dist.world import current_transport


@lru_cache(maxsize=4096)
def of_name(name: str) -> int:
    """The id that an op or a mesh starts from. Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def next_leaf(mesh: ProcessMesh | None) -> int:
    """The id of a tensor just placed. Counting by mesh keeps work on one mesh from renumbering another's."""
    if mesh is None:
        return 0
    leaves = current_transport.get().leaves
    leaves[mesh] += 1
    return (of_name(repr(mesh)) + leaves[mesh]) % 2**64
