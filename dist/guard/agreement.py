"""Ranks compare what decides their collectives: their plugins, and the sub-meshes of a reshard."""

import numpy as np

from shardwise.dist.comm.transport import Transport
from shardwise.dist.guard.fingerprint import stable_hash
from shardwise.dist.layout.mesh import Group, ProcessMesh
from shardwise.dist.runtime.process import this_process


def require_same_plugins(transport: Transport, group: Group) -> None:
    """Communicates, and notes the group in the guard's `same_plugins`."""
    texts = transport.gather_json(this_process.describe_plugins(), group)
    if len(set(texts)) > 1:
        found = [set(text.splitlines()) for text in texts]
        differences = [
            f"{plugin} only on rank(s) {[rank for rank, has in zip(group, found, strict=True) if plugin in has]}"
            for plugin in sorted(set.union(*found) - set.intersection(*found))
        ]
        raise RuntimeError(
            f"the ranks have different plugins: {'; '.join(differences) or 'their order differs'}. "
            f"Install and register the same ones on every rank"
        )
    transport.guard.same_plugins.add(group)


def require_same_submesh(transport: Transport, submesh: ProcessMesh, group: Group) -> None:
    """Communicates. A sub-mesh taken by axis name differs from rank to rank, and its messages would go astray."""
    found = np.empty(len(group), np.uint64)
    with transport.guard.lock(group):
        transport.all_gather(
            np.array([stable_hash(repr(submesh.mesh.tolist()))], np.uint64), found, [1] * len(group), group
        )
    if (found != found[0]).any():
        raise ValueError(
            f"the ranks name different sub-meshes, this one {submesh}, as they do with mesh['name']; "
            f"use one that is the same on all, such as mesh[0], or go through to_local() and dtensor_from_local()"
        )
