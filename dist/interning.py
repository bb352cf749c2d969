"""Immutable values that exist once, so that the dispatcher compares and hashes them by identity."""

import threading
from typing import Any
from weakref import WeakValueDictionary

_living: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()


class _Interning(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = super().__call__(*args, **kwargs)
        with _lock:
            return _living.setdefault((cls, *vars(value).values()), value)


class Interned(metaclass=_Interning):
    """Base for a `dataclass(frozen=True, eq=False)`: equal fields give the same object."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), tuple(vars(self).values())
