"""How to make a tensor again, for the tape to keep in its place."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Remat(NamedTuple):
    """Such as from the shard of a ZeRO stage 3 parameter to its gathered copy, or to a view of that."""

    source: Any
    version: int  # of the source, when the value was first made
    steps: tuple[Callable[[Any], Any], ...]

    def then(self, step: Callable[[Any], Any]) -> "Remat":
        return self._replace(steps=(*self.steps, step))

    def make(self) -> Any:
        """May communicate."""
        value = self.source
        for step in self.steps:
            value = step(value)
        return value
