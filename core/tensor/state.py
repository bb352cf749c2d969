"""What `state_dict` methods return, and loading values into a set of named tensors, all or nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.core.tensor._tensor import Tensor, as_tensor, piece_of, placeholder


class StateDict(dict[str, Any]):
    """A state that knows whose it is, so that a checkpoint loaded into it reaches the owner. A copy is a plain dict."""

    def __init__(self, owner: Any, /, **state: Any) -> None:
        super().__init__(state)
        self.owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ParameterNames(list[dict[str, Any]]):
    """The "params" of a state: JSON that says which parameter each position stands for. A copy is a plain list.

    An entry has the parameter's "group", the class and "instance" of its "model", and its "names" there; and in a
    checkpoint, the "keys" under which its value was saved. `tensors` has the parameters, where they are known.
    """

    def __init__(self, entries: Iterable[dict[str, Any]], tensors: Iterable[Tensor | None]) -> None:
        super().__init__(entries)
        self.tensors = list(tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def checked_names(entries: Any) -> ParameterNames:
    """The "params" of a state that has been through a file, or through the user's hands."""
    if not are_names(entries):
        raise ValueError("its 'params' is not as state_dict() made it")
    return ParameterNames(entries, getattr(entries, "tensors", [None] * len(entries)))


def are_names(entries: Any) -> bool:
    return isinstance(entries, list) and bool(entries) and all(map(_is_entry, entries))


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("group"), int):
        return False
    lists = [entry.get("model")], entry.get("names"), entry.get("keys", [])
    return all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)


def assign_all(targets: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
    """Give each target the array or tensor of the same name, keeping its dtype, layout and device."""
    missing, extra = [name for name in targets if name not in values], [name for name in values if name not in targets]
    if missing or extra:
        raise ValueError(f"the keys must match; missing {missing}, unexpected {extra}")
    loaded = []
    for name, target in targets.items():
        value = as_tensor(values[name], target.dtype)
        if value.shape != target.shape:
            raise ValueError(f"{name} has shape {target.shape}, but its new value has shape {value.shape}")
        if value is not target:
            loaded.append((target, placeholder(target._tiling, target.dtype, device=target.device).assign(value)))
    for target, value in loaded:
        target._hold(piece_of(value, rounded=False))
