"""The tensors and JSON values of a nested state, by dotted key."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.core._tensor import Tensor

MAX_DEPTH = 64


class Leaf(NamedTuple):
    path: tuple[str | int, ...]
    holder: Any  # the dict, list or tuple that it is in
    index: Any

    @property
    def value(self) -> Any:
        return self.holder[self.index]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor | np.ndarray)


def leaves_of(state: Any) -> dict[str, Leaf]:
    """Sorted by key. Dicts are opened, and so are lists that hold tensors; any other list is one JSON value."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, such as {{'model': model.state_dict()}}; got {type(state).__name__}")
    found: dict[str, Leaf] = {}
    _collect(state, (), found)
    return dict(sorted(found.items()))


def key_of(path: Sequence[str | int]) -> str:
    return ".".join(map(str, path))


def as_json(value: Any, key: str, depth: int = 0) -> Any:
    """`value` in plain types. What JSON would change in silence, such as a key that is a number, is refused."""
    _require_shallow(depth)
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [as_json(item, key, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: as_json(item, key, depth + 1) for name, item in value.items()}
    remedy = "pass its state_dict()" if hasattr(value, "state_dict") else "convert it"
    raise TypeError(f"{key!r} holds a {type(value).__name__}, which is neither a tensor nor a JSON value; {remedy}")


def _collect(holder: Any, above: tuple[str | int, ...], found: dict[str, Leaf]) -> None:
    _require_shallow(len(above))
    for index, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        if not isinstance(index, str | int):
            raise TypeError(f"keys must be strings or integers, got {index!r}")
        path = (*above, index)
        if (isinstance(value, Mapping) and value) or (isinstance(value, list | tuple) and _has_tensors(value, 0)):
            _collect(value, path, found)
        elif (key := key_of(path)) in found:
            raise ValueError(f"two entries have the key {key!r} once their names are joined by dots; rename one")
        elif key == "__metadata__" or key.encode(errors="replace").decode() != key:
            raise ValueError(f"safetensors cannot store the key {key!r}; rename it")
        else:
            found[key] = Leaf(path, holder, index)


def _has_tensors(value: Any, depth: int) -> bool:
    _require_shallow(depth)
    if isinstance(value, Mapping | list | tuple):
        return any(_has_tensors(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor | np.ndarray)


def _require_shallow(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the state is nested more than {MAX_DEPTH} deep, or holds itself")
