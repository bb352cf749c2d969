"""Loading. Everything is checked and read on all ranks before anything is changed on any."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._checkpoint.leaves import Leaf, key_of, leaves_of
from shardwise._checkpoint.manifest import Stored, StoredTensor, StoredValue
from shardwise._checkpoint.phases import Phases
from shardwise._checkpoint.reader import Reader
from shardwise.core._tensor import Tensor, piece_on
from shardwise.core.dtypes import DType, is_float
from shardwise.core.rank_rows import RankRows
from shardwise.dist.layout import Array, Box, Piece, ways
from shardwise.dist.lineage import next_leaf
from shardwise.dist.world import current_transport, get_rank, get_world_size


def load_state_dict(state: MutableMapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Fill `state` in place from a checkpoint's folder, or from a plain safetensors file.

    Tensors keep their mesh, placements, device and float dtype, whatever those were, and each rank reads only its
    own pieces. JSON values are replaced, so hand them on, as with `optimizer.load_state_dict(state["optimizer"])`.
    Every rank of the job calls it. An error is raised on all of them, and leaves `state` as it was.
    """
    if not current_transport.get().is_real:
        return
    phases = Phases("load_state_dict", path)
    with ExitStack() as files:
        load = _Load(state, path, files)
        identities = phases.run(load.open)
        keys = sorted({key for own in phases.run(lambda: load.match(identities)) for key in own})
        phases.run(lambda: load.reader.verify(keys, slice(get_rank(), None, get_world_size())))
        phases.run(load.read)
    if unused := sorted(load.reader.entries.keys() - keys):
        warnings.warn(
            f"load_state_dict: {len(unused)} saved key(s) were not asked for, such as {unused[0]!r}", stacklevel=2
        )
    for change in load.changes:
        change()


class _Load:
    def __init__(self, state: Any, path: Any, files: ExitStack) -> None:
        self._state, self._path, self._files = state, path, files
        self._matches: list[tuple[str, Leaf, Stored]] = []
        self._used: list[str] = []
        self.changes: list[Callable[[], object]] = []

    def open(self) -> list[str]:
        self.reader = self._files.enter_context(Reader(Path(self._path)))
        return [self.reader.identity, os.fspath(self._path)]

    def match(self, identities: list[list[str]]) -> list[str]:
        """The saved keys that `state` asks for."""
        for rank, (identity, path) in enumerate(identities):
            if identity != identities[0][0]:
                raise ValueError(
                    f"{identities[0][1]!r} on rank 0 and {path!r} on rank {rank} differ in content; load one on all"
                )
        missing = []
        for key, leaf in leaves_of(self._state).items():
            if key in self.reader.unreadable:
                raise TypeError(
                    f"{key!r} is stored as {self.reader.unreadable[key]}, which Shardwise lacks; convert it"
                )
            stored = self._own(key) if key in self.reader.entries else self._branch(leaf)
            if stored is None:
                missing.append(key)
            else:
                _require_fit(key, leaf, stored, isinstance(self.reader.entries.get(key), list))
                self._matches.append((key, leaf, stored))
        if missing:
            raise KeyError(
                f"it lacks {_some(missing)}; leave that out of the state. It has {_some([*self.reader.entries])}"
            )
        return self._used

    def read(self) -> None:
        first: dict[Tensor, tuple[str, Any]] = {}  # a tied weight has several keys
        for key, leaf, stored in self._matches:
            target = leaf.value
            if isinstance(stored, StoredValue):
                self.changes.append(partial(leaf.holder.__setitem__, leaf.index, _with_tuples(stored.value, target)))
            elif isinstance(target, Tensor):
                piece = self._piece(key, stored, target)
                other, earlier = first.setdefault(target, (key, piece))
                if other == key:
                    self.changes.append(partial(_fill, target, piece))
                elif piece is not None and piece.tobytes() != earlier.tobytes():
                    raise ValueError(f"{other!r} and {key!r} are one tensor here, but were saved unlike; leave one out")
            else:
                whole = self.reader.block(key, stored, Box.whole(stored.shape))
                self.changes.append(partial(np.copyto, target, _converted(key, whole, target.dtype)))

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
        branch: dict[Any, Any] = {}
        prefix, depth = key_of(leaf.path) + ".", len(leaf.path)
        for key in [key for key in self.reader.entries if key.startswith(prefix)]:
            if not isinstance(stored := self._own(key), StoredValue):
                raise TypeError(f"{key!r} is a tensor, so the state must have one there to be filled")
            holder = branch
            for name in stored.path[depth:-1]:
                holder = holder.setdefault(name, {})
            holder[stored.path[-1]] = stored.value
        return StoredValue(branch, [*leaf.path]) if branch else None

    def _piece(self, key: str, stored: StoredTensor, target: Tensor) -> Array | None:
        tiling = target._tiling
        if (box := tiling.box_of(get_rank())) is None:
            return None
        if stored.shape != target.shape:  # the rows of another number of ranks
            row, array = (0,) * (target.ndim - 1), np.zeros(box.shape)
            for index in range(stored.shape[0] if array.size else 0):
                array += self.reader.block(key, stored, Box((index, *row), box.shape, stored.shape)) / stored.shape[0]
        else:
            array = self.reader.block(
                key, stored, box, tiling.term_of(get_rank()), ways(tiling.layout, tiling.layout.partial)
            )
        return _converted(key, array, target.dtype)


def _converted(key: str, array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
        if result is not array and (np.isinf(result) & np.isfinite(array)).any():
            raise ValueError(f"{key!r} has values too large for {dtype}; load it into a wider dtype")
    return result


def _with_tuples(value: Any, old: Any) -> Any:
    """JSON has only lists. They become tuples again where the value that is replaced has one."""
    if type(value) is not list or type(old) not in (list, tuple):
        return value
    return type(old)(_with_tuples(item, old[i] if i < len(old) else None) for i, item in enumerate(value))


def _require_fit(key: str, leaf: Leaf, stored: Stored, by_rank: bool) -> None:
    target = leaf.value
    if leaf.is_tensor != isinstance(stored, StoredTensor):
        saved, given = ("a JSON value", "a tensor") if leaf.is_tensor else ("a tensor", f"a {type(target).__name__}")
        raise TypeError(f"{key!r} was saved as {saved}, but the state has {given} there")
    if isinstance(stored, StoredValue):
        if hasattr(target, "state_dict"):
            raise TypeError(f"{key!r} holds a {type(target).__name__}; pass its state_dict()")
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


def _fill(target: Tensor, array: Array | None) -> None:
    target._hold(piece_on(Piece(array, target._tiling, target.dtype, next_leaf(target.process_mesh)), target.device))


def _some(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:5])) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "") or "nothing"
