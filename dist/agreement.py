"""Ranks compare their plugins when they first meet, since different ops or rules would give different collectives."""

from collections.abc import Callable

import numpy as np

from shardwise.dist.lineage import of_name
from shardwise.dist.mesh import Group
from shardwise.dist.transport import Transport

describe_plugins: Callable[[], str] = str  # a line for each; the layer above supplies it


def require_same_plugins(transport: Transport, group: Group) -> None:
    """Communicates, once for each group."""
    if group in transport.agreed:
        return
    own = describe_plugins()
    text, summaries = np.frombuffer(own.encode(), np.uint8), np.empty((len(group), 2), np.uint64)
    transport.all_gather(np.array([of_name(own), text.size], np.uint64), summaries.ravel(), [2] * len(group), group)
    if (summaries != summaries[0]).any():
        lengths = summaries[:, 1].tolist()
        texts = np.empty(sum(lengths), np.uint8)
        transport.all_gather(text, texts, lengths, group)
        found = [set(part.tobytes().decode().splitlines()) for part in np.split(texts, np.cumsum(lengths[:-1]))]
        differences = [
            f"{plugin} only on rank(s) {[rank for rank, has in zip(group, found, strict=True) if plugin in has]}"
            for plugin in sorted(set.union(*found) - set.intersection(*found))
        ]
        raise RuntimeError(
            f"the ranks have different plugins: {'; '.join(differences) or 'their order differs'}. "
            f"Install and register the same ones on every rank"
        )
    transport.agreed.add(group)
