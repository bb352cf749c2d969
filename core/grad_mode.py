"""Whether ops are being recorded for backward. Each thread has its own mode."""

from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any

recording = ContextVar("recording", default=True)
in_backward = ContextVar("in_backward", default=False)
region: ContextVar[Any] = ContextVar("region", default=None)  # the innermost `recompute`, which the tape reports to


class setting(ContextDecorator):
    """Give a context variable a value within a block or a decorated function."""

    def __init__(self, flag: ContextVar[Any], value: Any) -> None:
        self._flag, self._value = flag, value
        self._previous: list[Any] = []

    def __enter__(self) -> None:
        self._previous.append(self._flag.get())
        self._flag.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._flag.set(self._previous.pop())

    def _recreate_cm(self) -> "setting":
        return setting(self._flag, self._value)  # threads may run one decorated function at once


def no_grad() -> setting:
    """Run a block, or a decorated function, without recording it for backward."""
    return setting(recording, False)


def is_grad_enabled() -> bool:
    """Whether ops are being recorded. In a gradient function: whether its result may be differentiated again."""
    return recording.get()
