"""Loading. Everything is checked on all ranks before anything is changed on any.

Only an object can tell if it accepts its state, so the old values are kept until all objects have. Meanwhile the
tensors are lazy, and take no memory unless an object reads them. Then the old values go, and the new ones are read.
"""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._training.checkpoint.filling import Source
from shardwise._training.checkpoint.leaves import KeyPath, Leaf, key_of, leaves_of
from shardwise._training.checkpoint.manifest import Stored, StoredTensor, StoredValue
from shardwise._training.checkpoint.parts import Part, resolved, with_tuples
from shardwise._training.checkpoint.pending import finish_pending
from shardwise._training.checkpoint.phases import Phases
from shardwise._training.checkpoint.reader import Reader, until_unreplaced
from shardwise.core.parallel.rank_rows import RankRows
from shardwise.core.tensor._tensor import Tensor, piece_of
from shardwise.core.tensor.dtypes import is_float
from shardwise.core.tensor.state import ParameterNames, are_names
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.world import current_transport, get_rank, get_world_size


def load_state_dict(state: Any, path: str | os.PathLike[str]) -> None:
    """Load `state` in place from a checkpoint's folder, or from a plain safetensors file.

    `state` is as for `save_state_dict`. Objects get their state through their own `load_state_dict`, and JSON values
    are replaced in their dict. Tensors keep their mesh, placements, device and float dtype, whatever those were, and
    each rank reads only its own shards. It first waits for any save that was begun with `wait=False`.

    Every rank of the job calls it. An error is raised on all of them, and leaves `state` as it was. Only if the disk
    fails once the files have been verified is it left partly loaded, which a `RuntimeError` then says.
    """
    if not current_transport.get().is_real:
        return
    finish_pending()
    phases, has_changed = Phases("load_state_dict", path), False

    def attempt() -> None:
        nonlocal has_changed
        load = _Load(state, path, phases)
        if unused := load.check():
            message = f"load_state_dict: {len(unused)} saved key(s) were not asked for, such as {unused[0]!r}"
            warnings.warn(message, stacklevel=4)
        load.hand_over()
        has_changed = True
        load.fill()

    try:
        until_unreplaced(attempt)
    except Exception as error:
        if not has_changed:
            raise
        # Not an OSError, on which a program may well go on with what it takes for its fresh state.
        raise RuntimeError(
            f"{error}. The state is now partly loaded; load a checkpoint again before using it"
        ) from error


class _Load:
    def __init__(self, state: Any, path: Any, phases: Phases) -> None:
        self._state, self._path, self._phases = state, path, phases
        self._parts: dict[KeyPath, Part] = {}
        self._matches: list[tuple[str, Leaf, Stored]] = []
        self._values: list[tuple[Leaf, Any]] = []  # JSON
        self._tensors: dict[Tensor, Source] = {}
        self._arrays: list[tuple[Array, Source]] = []  # those that no object needs to see
        self._owned_arrays: list[tuple[Array, Source]] = []
        self._used: list[str] = []
        self._passed_over: set[str] = set()  # on purpose, and so without a warning

    def check(self) -> list[str]:
        """Verify all that will be read, and change nothing. Returns the saved keys that are not used."""
        identities = self._phases.run(self._open)
        keys = sorted({key for own in self._run(lambda: self._match(identities)) for key in own})
        self._run(lambda: self.reader.verify(keys, slice(get_rank(), None, get_world_size())))
        self._run(self._check_values)
        return sorted(self.reader.entries.keys() - keys - self._passed_over)

    def hand_over(self) -> None:
        """Give the objects their states. If one refuses on any rank, all is undone on every rank."""
        with ExitStack() as undo_parts, ExitStack() as undo_values:
            self._run(lambda: self._put(undo_values))
            for part in sorted(self._parts.values(), key=lambda part: -len(part.path)):  # inner ones first
                undo_parts.callback(part.restore)
                self._run(part.load)
            undo_parts.pop_all()
            undo_values.pop_all()

    def fill(self) -> None:
        """Read the new values, into the memory that the old ones have left."""

        def read() -> None:
            for tensor in self._tensors:
                piece_of(tensor, rounded=False)  # a lazy tensor takes its values when it is first read
            for array, source in self._arrays:
                source.fill(array)

        self._run(read)

    def _run(self, work: Callable[[], Any]) -> list[Any]:
        return self._phases.run(self.reader.unless_replaced()(work))

    def _open(self) -> list[str]:
        self.reader = Reader(Path(self._path))
        return [self.reader.identity, os.fspath(self._path)]

    def _match(self, identities: list[list[str]]) -> list[str]:
        """The saved keys that `state` asks for."""
        for rank, (identity, path) in enumerate(identities):
            if identity != identities[0][0]:
                raise ValueError(
                    f"{identities[0][1]!r} on rank 0 and {path!r} on rank {rank} differ in content; load one on all"
                )
        tensors = {key: leaf.value for key, leaf in self._leaves().items() if isinstance(leaf.value, Tensor)}
        for place, part in self._parts.items():
            part.adapt(self._outline(place), tensors)
        missing = {}
        for key, leaf in (leaves := self._leaves()).items():
            if key in self.reader.unreadable:
                raise TypeError(
                    f"{key!r} is stored as {self.reader.unreadable[key]}, which Shardwise lacks; convert it"
                )
            if leaf.value is ...:
                self._passed_over.update(self._keys_under(leaf.path))
            elif isinstance(leaf.value, ParameterNames):
                if key in self.reader.entries:
                    saved = getattr(self._own(key), "value", None)
                    _require_same_order(key, leaf.value, resolved(saved, tensors, leaf.value))
            elif key not in self.reader.entries and _is_optional(leaf, leaves):
                continue
            elif (stored := self._own(key) if key in self.reader.entries else self._branch(leaf)) is not None:
                _require_fit(key, leaf, stored, isinstance(self.reader.entries.get(key), list))
                self._matches.append((key, leaf, stored))
            elif not (leaf.path in self._parts and not leaf.value):  # an object may have no state, as a ReLU has none
                missing[key] = leaf.value
        found = {id(leaf.value) for _, leaf, _ in self._matches if isinstance(leaf.value, Tensor)}
        if lacking := [key for key, value in missing.items() if id(value) not in found]:  # a tied weight needs one key
            raise KeyError(
                f"it lacks {_some(lacking)}; leave that out of the state. It has {_some([*self.reader.entries])}"
            )
        return self._used

    def _check_values(self) -> None:
        for key, leaf, stored in self._matches:
            target = leaf.value
            if isinstance(stored, StoredValue):
                self._values.append((leaf, with_tuples(stored.value, target)))
                continue
            source = Source(self.reader, key, stored, target)
            source.check()
            if isinstance(target, Tensor):
                source.require_same(self._tensors.setdefault(target, source))
            elif any(leaf.path[:depth] in self._parts for depth in range(len(leaf.path))):
                self._owned_arrays.append((target, source))
            else:
                self._arrays.append((target, source))

    def _put(self, undo: ExitStack) -> None:
        for tensor, source in self._tensors.items():
            undo.callback(source.attach(tensor))
        for array, source in self._owned_arrays:  # which cannot be lazy
            undo.callback(np.copyto, array, array.copy())
            source.fill(array)
        for leaf, value in self._values:
            undo.callback(leaf.holder.__setitem__, leaf.index, leaf.value)
            leaf.holder[leaf.index] = value

    def _leaves(self) -> dict[str, Leaf]:
        def unpack(value: Any, path: KeyPath) -> Any:
            if path not in self._parts:
                self._parts[path] = Part(value, path)
            return self._parts[path].state

        return leaves_of(self._state, unpack)

    def _keys_under(self, path: KeyPath) -> list[str]:
        prefix = key_of((*path, ""))
        return [key for key in self.reader.entries if key.startswith(prefix)]

    def _outline(self, path: KeyPath) -> dict[Any, Any]:
        """What was saved under `path`, as nested dicts with None for each tensor."""
        outline: dict[Any, Any] = {}
        for key in self._keys_under(path):
            entry = self.reader.entries[key]
            stored = entry[get_rank() % len(entry)] if isinstance(entry, list) else entry
            names: list[Any] = key.removeprefix(key_of((*path, ""))).split(".")
            if isinstance(stored, StoredValue) and key_of(stored.path[: len(path)]) == key_of(path):
                names = stored.path[len(path) :]
            holder = outline
            for name in names[:-1]:
                if not isinstance(holder.get(name), dict):
                    holder[name] = {}
                holder = holder[name]
            holder[names[-1]] = stored.value if isinstance(stored, StoredValue) else None
        return outline

    def _own(self, key: str) -> Stored:
        entry = self.reader.entries[key]
        self._used.append(key)
        if isinstance(entry, list) and len(entry) != get_world_size():
            raise ValueError(
                f"{key!r} differed between the {len(entry)} rank(s) that saved it, so it cannot go to "
                f"{get_world_size()}; load it on as many, or leave it out of the state"
            )
        return entry[get_rank()] if isinstance(entry, list) else entry

    def _branch(self, leaf: Leaf) -> StoredValue | None:
        """None or an empty dict asks for the whole dict of JSON values that was saved in its place."""
        if leaf.value is not None and not isinstance(leaf.value, Mapping):
            return None
        for key in self._keys_under(leaf.path):
            if not isinstance(self._own(key), StoredValue):
                raise TypeError(f"{key!r} is a tensor, so the state must have one there to be filled")
        return StoredValue(branch, [*leaf.path]) if (branch := self._outline(leaf.path)) else None


def _is_optional(leaf: Leaf, leaves: Mapping[str, Leaf]) -> bool:
    """In a copy of an optimizer's state: the names, which a checkpoint may lack, or a frozen parameter's `{}`."""
    if leaf.path[-2:-1] == ("state",) and isinstance(leaf.value, dict):
        leaf = leaves.get(key_of((*leaf.path[:-2], "params")), leaf)
    return leaf.path[-1] == "params" and are_names(leaf.value)


def _require_same_order(key: str, own: ParameterNames, saved: ParameterNames) -> None:
    """Optimizer state is filled by position. A state whose owner is known has been put in the saved order already."""
    for mine, theirs, parameter, loaded in zip(own, saved, own.tensors, saved.tensors, strict=False):
        is_renamed = mine["names"] and theirs["names"] and {*mine["names"]}.isdisjoint(theirs["names"])
        if is_renamed if loaded is None else loaded is not parameter:
            raise ValueError(
                f"{key!r} lists other parameters than were saved, or in another order, and a copied or edited "
                f"state_dict() can be filled only by position; pass the optimizer or schedule itself"
            )


def _require_fit(key: str, leaf: Leaf, stored: Stored, by_rank: bool) -> None:
    target = leaf.value
    if leaf.is_tensor != isinstance(stored, StoredTensor):
        saved, given = ("a JSON value", "a tensor") if leaf.is_tensor else ("a tensor", f"a {type(target).__name__}")
        raise TypeError(f"{key!r} was saved as {saved}, but the state has {given} there")
    if isinstance(stored, StoredValue):
        if not hasattr(leaf.holder, "__setitem__"):
            raise TypeError(
                f"{key!r} is in a {type(leaf.holder).__name__}, which cannot be changed; use a list or a dict"
            )
        return
    refits = isinstance(target, RankRows) and math.prod(stored.shape) > 0 and stored.shape[1:] == target.shape[1:]
    if stored.shape != target.shape and not refits:
        raise ValueError(f"{key!r} was saved with shape {stored.shape}, but has shape {target.shape} in the state")
    if stored.dtype != target.dtype and not (is_float(stored.dtype) and is_float(target.dtype)):
        raise TypeError(f"{key!r} was saved as {stored.dtype}, but is {target.dtype} in the state; only floats convert")
    if not (target.is_leaf if isinstance(target, Tensor) else target.flags.writeable):
        raise ValueError(f"{key!r} cannot be overwritten, being read-only or the result of an op; pass a copy")
    if by_rank and isinstance(target, Tensor) and target.is_dist():
        raise ValueError(f"{key!r} differed between ranks, so it is not one global value; pass a tensor with no mesh")


def _some(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:5])) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "") or "nothing"
