"""Stopping the job when ranks hold different values where a placement says Replicate()."""

from collections.abc import Iterable

from shardwise.dist.comm.collectives import agree
from shardwise.dist.guard.fingerprint import fingerprint
from shardwise.dist.guard.settings import ENABLED
from shardwise.dist.layout.mesh import Group, group_along
from shardwise.dist.layout.tiling import Piece
from shardwise.dist.runtime.world import current_transport, get_rank


def is_guarded() -> bool:
    """Whether there are other ranks to compare values with."""
    transport = current_transport.get()
    return ENABLED and transport.size > 1 and transport.is_real


def require_equal_replicas(call: str, pieces: Iterable[Piece]) -> None:
    """Stop the job unless the ranks along the replicated axes of each of `pieces` hold the same values.

    It communicates, once for each group of ranks. `call` names the caller in the report.
    """
    if not is_guarded():
        return
    held: dict[Group, list[Piece]] = {}
    for piece in pieces:
        layout = piece.tiling.layout
        if layout.mesh is not None and piece.array is not None:
            held.setdefault(group_along(layout.mesh, layout.replicated_axes, get_rank()), []).append(piece)
    for group, own in held.items():
        if len(group) > 1:
            replicas = fingerprint(*(piece.array for piece in own if piece.array is not None))
            agree(call, group, own[0]._replace(lineage=0) if len(own) == 1 else None, replicas=replicas)
