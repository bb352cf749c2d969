"""Immutable values that exist once, so that the dispatcher compares and hashes them by identity."""

import dataclasses
import threading
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

_living: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()


class _Interning(type):
    @lru_cache(maxsize=4096)  # noqa: B019  (only a shortcut: it is the weak table that keeps values unique)
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = super().__call__(*args, **kwargs)
        with _lock:
            return _living.setdefault(value.__reduce__(), value)


class Interned(metaclass=_Interning):
    """Base for a `dataclass(frozen=True, eq=False)`: equal fields give the same object."""

    def __reduce__(self: Any) -> tuple[type, tuple[Any, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))
