"""A record of the collectives that a stretch of code runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from shardwise.dist.layout import Piece, Shape
from shardwise.dist.mesh import Group
from shardwise.dist.sites import user_line


@dataclass(frozen=True)
class Collective:
    """One collective, as this rank saw it."""

    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, broadcast or barrier
    nbytes: int  # the size of this rank's input
    ranks: Group
    shape: Shape  # the global shape of the value
    dtype: str
    source: str  # "file:line" of the innermost caller outside Shardwise; in backward, of the forward op
    lineage: int = field(repr=False)


@dataclass
class Trace:
    collectives: list[Collective] = field(default_factory=list)


_open_traces: ContextVar[tuple[Trace, ...]] = ContextVar("traces", default=())


@contextmanager
def trace() -> Iterator[Trace]:
    """Record this rank's collectives: `with trace() as t: ...`, then read `t.collectives`. Traces nest."""
    opened = Trace()
    token = _open_traces.set((*_open_traces.get(), opened))
    try:
        yield opened
    finally:
        _open_traces.reset(token)


def note(kind: str, nbytes: int, group: Group, subject: Piece) -> None:
    """Add a collective to the open traces."""
    traces = _open_traces.get()
    if traces:
        entry = Collective(kind, nbytes, group, subject.tiling.shape, subject.dtype.name, user_line(), subject.lineage)
        for opened in traces:
            opened.collectives.append(entry)
