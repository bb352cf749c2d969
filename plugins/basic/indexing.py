"""NumPy's indexing, as slices first and then one lookup by integer arrays or by a mask."""

import operator
from typing import Any

import numpy as np

from shardwise.core import Tensor, as_tensor, composite
from shardwise.plugins.basic.gathering import looked_up
from shardwise.plugins.basic.masking import masked, nonzero
from shardwise.plugins.basic.slicing import sliced


@composite(
    samples=[
        *(((5, 3), 2), ((7, 4), np.s_[1::2, -1]), ((4, 5, 3), np.s_[..., None, ::-1]), ((5, 3), np.s_[4:2])),
        *(((4, 5, 3), np.s_[[3, 0], 1:, [[1], [-1]]]), ((2, 5, 3), np.s_[:, np.eye(5, 3, dtype=bool)])),
    ]
)
def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, for an index made of integers, slices, None, `...`, and arrays of integers or booleans."""
    given = [_entry(entry, x.device) for entry in (index if isinstance(index, tuple) else (index,))]
    ranges: list[range] = []
    shape: list[int] = []  # of the result of the slices
    arrays: dict[int, Tensor] = {}  # by the first dimension of that result which each one indexes
    for entry in _expanded(given, x.ndim):
        dim = len(ranges)
        if entry is None:
            shape.append(1)
        elif isinstance(entry, slice):
            ranges.append(range(x.shape[dim])[entry])
            shape.append(len(ranges[-1]))
        elif isinstance(entry, Tensor):
            lengths = x.shape[dim : dim + _width(entry)]
            if entry.dtype.kind == "b" and entry.shape != lengths:
                raise IndexError(f"a mask of shape {entry.shape} does not fit the dimensions of lengths {lengths}")
            arrays[len(shape)] = entry if lengths else entry.reshape(1)  # True or False selects from a new dimension
            ranges += map(range, lengths)
            shape += lengths or [1]
        elif -x.shape[dim] <= entry < x.shape[dim]:
            ranges.append(range(entry % x.shape[dim], entry % x.shape[dim] + 1))
        else:
            raise IndexError(f"index {entry} is out of range for dimension {dim}, of length {x.shape[dim]}")
    part = sliced(x, ranges)
    if part.shape != tuple(shape) or (part is x and not arrays):
        part = part.reshape(shape)
    return _at_arrays(part, arrays, given) if arrays else part


def _at_arrays(x: Tensor, arrays: dict[int, Tensor], given: list[Any]) -> Tensor:
    """The entries take the indexed dimensions' place if those are neighbours, integers counted, and else come first."""
    axis, lookups = min(arrays), [place for place, entry in enumerate(given) if isinstance(entry, int | Tensor)]
    if lookups[-1] - lookups[0] >= len(lookups):
        indexed = [dim for first, entry in arrays.items() for dim in range(first, first + _width(entry))]
        x, axis = x.transpose([*indexed, *(dim for dim in range(x.ndim) if dim not in indexed)]), 0
    first, *others = arrays.values()
    if first.dtype.kind == "b" and not others:
        return masked(x, first, axis)
    indices = [index for entry in arrays.values() for index in (nonzero(entry) if entry.dtype.kind == "b" else [entry])]
    return looked_up(x, indices, axis)


def _entry(entry: Any, device: str) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return operator.index(entry)
    if isinstance(entry, Tensor | list | tuple | range | bool) or hasattr(entry, "__array__"):
        array = as_tensor(entry, device=device)
        if array.dtype.kind in "biu":
            return array
        if not array.size and isinstance(entry, list | tuple | range):
            return array.astype(np.int64)
    raise TypeError("an index may hold integers, slices, None, '...', and arrays of integers or booleans")


def _width(entry: Any) -> int:
    """How many dimensions an entry indexes."""
    if isinstance(entry, Tensor) and entry.dtype.kind == "b":
        return entry.ndim
    return int(entry is not None and entry is not ...)


def _expanded(entries: list[Any], ndim: int) -> list[Any]:
    """The index with a slice for each dimension that it leaves out."""
    spare, gaps = ndim - sum(map(_width, entries)), [place for place, entry in enumerate(entries) if entry is ...]
    if spare < 0 or len(gaps) > 1:
        raise IndexError(f"an index may cover at most the tensor's {ndim} dimension(s), with at most one '...'")
    gap = gaps[0] if gaps else len(entries)
    return entries[:gap] + [slice(None)] * spare + entries[gap + 1 :]


OPS = [getitem]
