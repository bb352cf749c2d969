"""The tensors and JSON values of a nested state, by dotted key."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.state import StateDict

MAX_DEPTH = 64

KeyPath = tuple[str | int, ...]
Unpack = Callable[[Any, KeyPath], Mapping[Any, Any]]  # from an object or a StateDict, and its place, to its state


class Leaf(NamedTuple):
    path: KeyPath
    holder: Any  # the dict, list or tuple that it is in
    index: Any

    @property
    def value(self) -> Any:
        return self.holder[self.index]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor | np.ndarray)


def state_of(value: Any, path: KeyPath = ()) -> Mapping[Any, Any]:
    state = value.state_dict() if _is_object(value) else value
    if not isinstance(state, Mapping):
        raise TypeError(f"{type(value).__name__}.state_dict() must return a dict, got {type(state).__name__}")
    return state


def leaves_of(state: Any, unpack: Unpack = state_of) -> dict[str, Leaf]:
    """Sorted by key. Dicts and objects are opened, and so are lists that hold tensors or objects.

    Any other list is one JSON value.
    """
    opened = unpack(state, ()) if _is_owned(state) else state
    if not isinstance(opened, Mapping):
        raise TypeError(f"state must be a dict, such as {{'model': model}}, or a model; got {type(state).__name__}")
    found: dict[str, Leaf] = {}
    _collect(opened, (), found, unpack)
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
    raise TypeError(
        f"{key!r} holds a {type(value).__name__}, which is neither a tensor nor a JSON value, and has no "
        f"state_dict(); convert it"
    )


def has_state(value: Any, depth: int = 0) -> bool:
    """Whether it is or holds a tensor, or an object with a state."""
    _require_shallow(depth)
    if isinstance(value, Tensor | np.ndarray) or _is_owned(value):
        return True
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(has_state(item, depth + 1) for item in items)


def _collect(holder: Any, above: KeyPath, found: dict[str, Leaf], unpack: Unpack) -> None:
    _require_shallow(len(above))
    for index, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        if not isinstance(index, str | int):
            raise TypeError(f"keys must be strings or integers, got {index!r}")
        path, place = (*above, index), holder
        if _is_owned(value):
            value = unpack(value, path)
            place = {index: value}  # so that a load does not replace the object
        if (isinstance(value, Mapping) and value) or (isinstance(value, list | tuple) and has_state(value)):
            _collect(value, path, found, unpack)
        elif (key := key_of(path)) in found:
            raise ValueError(f"two entries have the key {key!r} once their names are joined by dots; rename one")
        elif key == "__metadata__" or key.encode(errors="replace").decode() != key:
            raise ValueError(f"safetensors cannot store the key {key!r}; rename it")
        else:
            found[key] = Leaf(path, place, index)


def _is_object(value: Any) -> bool:
    return hasattr(value, "state_dict") and not isinstance(value, type)


def _is_owned(value: Any) -> bool:
    return isinstance(value, StateDict) or _is_object(value)


def _require_shallow(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the state is nested more than {MAX_DEPTH} deep, or holds itself")
