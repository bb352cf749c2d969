"""Recording collectives for the traces that are open. With none open, this costs one lookup."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from shardwise.dist.guard.handshake import Handshake
from shardwise.dist.guard.sites import user_line
from shardwise.dist.layout.mesh import Group, ProcessMesh, coordinate_of
from shardwise.dist.layout.placements import Placement
from shardwise.dist.layout.tiling import Shape


@dataclass
class Collective:
    """One collective, as this rank saw it.

    Attributes:
        kind: "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast" or "barrier".
        nbytes: The size of this rank's input.
        ranks: The ranks that took part.
        axes: The mesh axes that those ranks lie along. There are none between two meshes, or without a mesh.
        shape: The global shape of the tensor.
        dtype: The name of its dtype.
        before: Its placements before the collective, if it has any.
        after: Its placements after the collective, if it has any.
        source: The "file:line" of the innermost caller outside Shardwise. In backward, that of the forward op.
        implicit: Whether an op resharded an operand whose layout did not suit its sharding rule.
        op: The op that needed the collective.
        overlapped: Whether it ran in the background, while the rank went on.
        seconds: The time for which it held the rank up.
        waited: The part of that time spent waiting for the other ranks to arrive. It is 0 without the guard.
    """

    kind: str
    nbytes: int
    ranks: Group
    axes: tuple[str, ...]
    shape: Shape
    dtype: str
    before: list[Placement] | None
    after: list[Placement] | None
    source: str
    implicit: bool
    lineage: int = field(repr=False)
    op: str = ""
    start: float = field(default=0, repr=False)  # by `time.perf_counter`
    overlapped: bool = False
    seconds: float = 0
    waited: float = 0


listeners: ContextVar[tuple[Callable[[Collective], None], ...]] = ContextVar("listeners", default=())
# Gets each collective's `Handshake`, without its data. Unlike a listener, it costs next to nothing.
journal: ContextVar[Callable[[Handshake], None] | None] = ContextVar("journal", default=None)
current_step: ContextVar[Any] = ContextVar("step", default=None)  # of the reshard plan that is being run
implicit_reshard = ContextVar("implicit_reshard", default=False)  # whether an op is resharding its operand


def announce(handshake: Handshake, nbytes: int) -> Collective:
    """Tell the listeners of a collective that is about to begin. One may refuse it, by raising."""
    _, tiling, dtype, lineage, _ = handshake.subject
    step, mesh = current_step.get(), tiling.layout.mesh
    if step is not None:
        before, after = step.source.layout.placements, step.target.layout.placements
    else:
        reduced = tiling.with_partial(()).layout.placements if handshake.kind == "all_reduce" else None
        before, after = tiling.layout.placements, reduced
    axes = () if mesh is None else _axes_of(handshake.group, mesh)
    described = handshake.kind, nbytes, handshake.group, axes, tiling.shape, dtype.name, before, after
    entry = Collective(*described, user_line(), implicit_reshard.get(), lineage)
    for listener in listeners.get():
        listener(entry)
    entry.start = time.perf_counter()
    return entry


@lru_cache(maxsize=256)
def _axes_of(group: Group, mesh: ProcessMesh) -> tuple[str, ...]:
    places: list[Any] = [coordinate_of(mesh, rank) for rank in group]
    if None in places:
        return ()
    return tuple(
        name for name, along in zip(mesh.dim_names, zip(*places, strict=True), strict=True) if len({*along}) > 1
    )
