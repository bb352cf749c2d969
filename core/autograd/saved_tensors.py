"""Two ways for the tape to keep less than backward reads: a `Remat` for one tensor, and a hook for a block of code."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol


class Remat(NamedTuple):
    """How to make a tensor again, such as the gathered copy of a ZeRO stage 3 parameter, or a view of that."""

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


Saved = tuple[list[Any], list[tuple[Any, int]]]  # a node's saved values, and (tensor, version) for the tensors in them


class SavedTensorsHook(Protocol):
    """Like PyTorch's `saved_tensors_hooks`, for a whole node at a time. `recompute` is one."""

    scope: object  # names the block, without keeping the hook alive

    def pack(self, call: Any, saved: Saved, inputs: list[Any]) -> Callable[[], Saved] | None:
        """The function that backward calls to get `saved` back, or None for the node to keep it.

        `call` is the op and its outputs' specs, and `inputs` are the operands that are leaves with gradients.
        """


saved_tensors_hook: ContextVar[SavedTensorsHook | None] = ContextVar("saved tensors hook", default=None)
