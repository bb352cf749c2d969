"""Results that are computed only when they are read. `sw.compile` makes them, in order to fuse their ops."""

from typing import Any, Protocol
from weakref import WeakSet

from shardwise.dist.layout.tiling import Array


class Work(Protocol):
    def run(self) -> None:
        """Give an array to each of its `Deferred` results that is still alive. Later calls do nothing."""


class Deferred:
    """What a tensor holds in place of its buffer. Only tensors keep one alive, so a dead one will never be read."""

    __slots__ = ("__weakref__", "array", "dtype", "index", "work")

    def __init__(self, work: Work, index: int, dtype: Any) -> None:
        self.work, self.index, self.dtype = work, index, dtype
        self.array: Array | None = None

    def computed(self) -> Array | None:
        self.work.run()
        return self.array


unfinished: WeakSet[Work] = WeakSet()


def finish_all() -> None:
    """Before another library gets memory that it may write to. An op would copy it first, but that library will not."""
    for work in list(unfinished):
        work.run()
