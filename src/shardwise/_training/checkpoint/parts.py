"""The objects in a state, such as a model or an optimizer, which are loaded through their own `load_state_dict`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardwise._training.checkpoint.leaves import KeyPath, has_state, leaves_of, state_of
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.state import ParameterNames, StateDict, checked_names


class Part:
    """An object, or the result of its `state_dict` if that knows its owner."""

    def __init__(self, given: Any, path: KeyPath) -> None:
        self.given, self.path = given, path
        self._owner = given.owner if isinstance(given, StateDict) else given
        if not hasattr(self._owner, "load_state_dict"):
            raise TypeError(f"a {type(given).__name__} has no load_state_dict(); pass its state_dict() to be filled")
        own = state_of(self._owner)
        self._maker = getattr(own, "owner", self._owner)  # a wrapper may hand out an optimizer's state as its own
        self._before = _copied(own)
        # Entries that the user has taken out of a state are not loaded, and those put in are.
        self._is_edited = isinstance(given, StateDict) and leaves_of(given).keys() != leaves_of(own).keys()
        self.state: Any = given if self._is_edited else dict(own)

    def adapt(self, saved: dict[Any, Any], tensors: Mapping[str, Tensor]) -> None:
        """Make `state` ask for what was saved, of which `saved` has the JSON values, and None for each tensor."""
        if self._is_edited or not saved:
            return
        own, self.state = self.state, _shaped_as(self.state, saved)
        if isinstance(own.get("params"), ParameterNames):
            self.state.pop("params", None)
            if "params" in saved:
                self.state["params"] = resolved(saved["params"], tensors, own["params"])
            if hasattr(self._maker, "_tensors_to_fill") and "state" in saved:
                self.state["state"] = self._maker._tensors_to_fill(self.state | {"state": saved["state"]})

    def load(self) -> None:
        """Hand the filled state to its owner."""
        try:
            self._hand_on(_overlaid(self._before, self.state) if self._is_edited else self.state)
        except KeyError as error:
            raise KeyError(f"{type(self._owner).__name__}.load_state_dict did not find {error}") from None

    def restore(self) -> None:
        with suppress(Exception):  # which would hide the error that is being raised on all ranks
            self._hand_on(self._before)

    def _hand_on(self, state: Any) -> None:
        self._owner.load_state_dict(_copied(state))
        if isinstance(self.given, StateDict) and not self._is_edited:
            self.given.update(self._owner.state_dict())


def resolved(entries: Any, tensors: Mapping[str, Tensor], own: ParameterNames) -> ParameterNames:
    """Saved "params", each with the tensor that is loaded from one of its keys, if there is one."""
    if {*own.tensors}.isdisjoint(tensors.values()):  # the weights go to a copy, so their keys tell nothing
        tensors = {}
    names = checked_names(entries)
    keys = (filter(tensors.__contains__, entry.get("keys", ())) for entry in names)
    return ParameterNames(names, (next(map(tensors.get, found), None) for found in keys))


def with_tuples(value: Any, old: Any) -> Any:
    """JSON has only lists. They become tuples again where the value that is replaced has one."""
    if isinstance(value, dict) and isinstance(old, Mapping):
        return {name: with_tuples(item, old.get(name)) for name, item in value.items()}
    if type(value) is not list or type(old) not in (list, tuple):
        return value
    return type(old)(with_tuples(item, old[i] if i < len(old) else None) for i, item in enumerate(value))


def _shaped_as(own: Any, saved: Any) -> Any:
    """JSON values go by what was saved, since an object may have gained or dropped some as it ran."""
    if not isinstance(own, Mapping) or isinstance(own, StateDict) or not isinstance(saved, dict):
        return own
    if not has_state(own):
        return with_tuples(saved, own)
    return {name: _shaped_as(item, saved.get(name)) for name, item in own.items() if name in saved or has_state(item)}


def _overlaid(own: Any, given: Any) -> Any:
    if not isinstance(own, Mapping) or not isinstance(given, Mapping):
        return given
    return {name: _overlaid(item, given[name]) if name in given else item for name, item in own.items()}


def _copied(state: Any) -> Any:
    """The same tensors in dicts and lists of their own, which the owner may keep or change."""
    if isinstance(state, Mapping):
        return {name: _copied(item) for name, item in state.items()}
    return [*map(_copied, state)] if type(state) is list else state
