"""Whether ops are being recorded for backward. Each thread has its own mode."""

from contextlib import ContextDecorator
from contextvars import ContextVar

recording = ContextVar("recording", default=True)
in_backward = ContextVar("in_backward", default=False)


class setting(ContextDecorator):
    """Give a flag a value within a block or a decorated function."""

    def __init__(self, flag: ContextVar[bool], value: bool) -> None:
        self._flag, self._value = flag, value
        self._previous: list[bool] = []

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
