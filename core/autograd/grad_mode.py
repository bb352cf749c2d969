"""Whether ops are being recorded for backward. Each thread has its own mode."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shardwise.dist.runtime.context import setting

recording = ContextVar("recording", default=True)
in_backward = ContextVar("in_backward", default=False)
region: ContextVar[Any] = ContextVar("region", default=None)  # the innermost `recompute`, which the tape reports to

Snapshot = Callable[[], Callable[[], None]]  # notes the present value of some state, and returns how to put it back
changes: ContextVar[list[tuple[Snapshot, Callable[[], None]]] | None] = ContextVar("changes", default=None)


def note_change(snapshot: Snapshot) -> None:
    """Call this before changing state, so that `recompute`, which runs a function twice, changes it once."""
    if (noted := changes.get()) is not None:
        noted.append((snapshot, snapshot()))


def no_grad() -> setting:
    """Run a block, or a decorated function, without recording it for backward."""
    return setting(recording, False)


def is_grad_enabled() -> bool:
    """Whether ops are being recorded. In a gradient function: whether its result may be differentiated again."""
    return recording.get()
