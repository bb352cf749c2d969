"""Changes of state within a function that may run twice, as under `recompute`, and must change that state once."""

from collections.abc import Callable
from contextvars import ContextVar

Snapshot = Callable[[], Callable[[], None]]  # notes the present value of some state, and returns how to put it back
UndoLog = list[tuple[Snapshot, Callable[[], None]]]

undo_log: ContextVar[UndoLog | None] = ContextVar("undo log", default=None)


def note_change(snapshot: Snapshot) -> None:
    """Call this before changing state."""
    if (log := undo_log.get()) is not None:
        log.append((snapshot, snapshot()))
