"""Giving a context variable a value for a while."""

from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any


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
