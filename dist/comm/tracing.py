"""Taking note of collectives for the traces that are open. With none open, this costs one lookup."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from shardwise.dist.guard.handshake import Handshake
from shardwise.dist.guard.sites import user_line
from shardwise.dist.layout.mesh import Group, ProcessMesh, coordinate_of
from shardwise.dist.layout.placements import Placement
from shardwise.dist.layout.tiling import Shape


@dataclass
class Collective:
    """One collective, as this rank saw it."""

    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, broadcast or barrier
    nbytes: int  # the size of this rank's input
    ranks: Group
    axes: tuple[str, ...]  # the mesh axes that those ranks lie along; none between meshes, or without one
    shape: Shape  # the global shape of the value
    dtype: str
    before: list[Placement] | None  # the value's placements, where it has any
    after: list[Placement] | None
    source: str  # "file:line" of the innermost caller outside Shardwise; in backward, of the forward op
    implicit: bool  # whether an op moved its operand, which did not suit its rule
    lineage: int = field(repr=False)
    op: str = ""  # what forced it
    start: float = field(default=0, repr=False)  # by `time.perf_counter`
    seconds: float = 0  # in all
    waited: float = 0  # of those, for the other ranks to arrive; 0 without the guard


listeners: ContextVar[tuple[Callable[[Collective], None], ...]] = ContextVar("listeners", default=())
current_step: ContextVar[Any] = ContextVar("step", default=None)  # of the reshard plan that is being run
implicit_reshard = ContextVar("implicit_reshard", default=False)  # whether that is an op's move of its operand


def announce(handshake: Handshake, nbytes: int) -> Collective:
    """Tell the listeners of a collective that is about to begin. One may refuse it, by raising."""
    _, tiling, dtype, lineage, _ = handshake.subject
    step, mesh = current_step.get(), tiling.layout.mesh
    if step is not None:
        before, after = step.source.layout.placements, step.target.layout.placements
    else:
        resolved = tiling.with_partial(()).layout.placements if handshake.kind == "all_reduce" else None
        before, after = tiling.layout.placements, resolved
    axes = () if mesh is None else _axes_of(handshake.group, mesh)
    described = handshake.kind, nbytes, handshake.group, axes, tiling.shape, dtype.name, before, after
    entry = Collective(*described, user_line(), implicit_reshard.get(), lineage)
    for listener in listeners.get():
        listener(entry)
    entry.start = time.perf_counter()
    return entry


class Timed:
    """A transport that adds the time of its calls to a collective, whose ranks have just met."""

    def __init__(self, transport: Any, entry: Collective) -> None:
        self._transport, self._entry, self.rank = transport, entry, transport.rank
        entry.seconds = entry.waited = time.perf_counter() - entry.start

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = getattr(self._transport, name)(*arguments)
            self._entry.seconds = time.perf_counter() - self._entry.start
            return result

        return call


def _axes_of(group: Group, mesh: ProcessMesh) -> tuple[str, ...]:
    places: list[Any] = [coordinate_of(mesh, rank) for rank in group]
    if None in places:
        return ()
    return tuple(
        name for name, along in zip(mesh.dim_names, zip(*places, strict=True), strict=True) if len({*along}) > 1
    )
