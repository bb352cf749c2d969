"""Ranks compare their plugins, which decide their collectives."""

from shardwise.dist.comm.transport import Transport
from shardwise.dist.layout.mesh import Group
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
