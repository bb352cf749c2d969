"""Basic indexing. A slice of a split dimension moves nothing: each rank keeps its part, and the cuts turn ragged."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.core import Factors, Meta, Tensor, Window, composite, op
from shardwise.kernels.jit import Array

Spans = Sequence[tuple[int, ...]]  # for each dimension, the start, stop and step of a `range`


def _terms(shape: Sequence[int], spans: Spans) -> tuple[list[Any], list[Any], list[str]]:
    """The terms of the whole and of the part, and the factors that must stay whole, being read backwards."""
    names = [f"d{dim}" for dim in range(len(shape))]
    part = [Window(name, start, abs(step)) for name, (start, _, step) in zip(names, spans, strict=True)]
    return names, part, [name for name, (_, _, step) in zip(names, spans, strict=True) if step < 0]


def _local_index(spans: Spans, whole: Any, part: Any) -> tuple[Any, ...]:
    """Where the part's box lies in the array that holds the whole's box."""
    index = []
    for (start, _, step), origin, first, count in zip(spans, whole.start, part.start, part.shape, strict=True):
        begin = start + first * step - origin
        end = begin + count * step
        index.append(slice(begin, end if end >= 0 else None, step) if count else slice(0, 0))
    return (*index, ...)


def _slice_rule(x: Meta, spans: Spans) -> Factors:
    whole, part, backwards = _terms(x.shape, spans)
    return Factors(([whole], [part]), whole=backwards, linear="x")


@op(spmd=_slice_rule, samples=[((7, 4), ((1, 7, 2), (3, -1, -1))), ((5, 3), ((3, 5, 1), (0, 3, 1)))])
def _slice(x: Meta, spans: Spans) -> Meta:
    return Meta(tuple(len(range(*span)) for span in spans), x.dtype)


_slice.view(lambda x, spans, boxes: x[_local_index(spans, boxes.x, boxes.out)])


@_slice.grad
def _(grad: Tensor, x: Meta, spans: Spans) -> Tensor:
    return _unslice(grad, spans, x.shape)


def _unslice_rule(x: Meta, spans: Spans, shape: Sequence[int]) -> Factors:
    whole, part, backwards = _terms(shape, spans)
    return Factors(([part], [whole]), whole=backwards, linear="x")


@op(spmd=_unslice_rule, samples=[((3, 4), ((1, 7, 2), (3, -1, -1)), (7, 4))])
def _unslice(x: Meta, spans: Spans, shape: Sequence[int]) -> Meta:
    """Zeros of `shape`, with `x` at `spans`."""
    return Meta(tuple(shape), x.dtype)


@_unslice.kernel("cpu", strided=True)
def _(x: Array, spans: Spans, shape: Sequence[int], out: Array, boxes: Any) -> None:
    out.fill(0)
    out[_local_index(spans, boxes.out, boxes.x)] = x


_unslice.grad(lambda grad, spans: _slice(grad, spans))


@composite(samples=[((5, 3), 2), ((7, 4), np.s_[1::2, -1]), ((4, 5, 3), np.s_[..., None, ::-1]), ((5, 3), np.s_[4:2])])
def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, for an index made of integers, slices, None and `...`."""
    spans: list[tuple[int, ...]] = []
    shape = []
    for entry in _expanded(index, x.ndim):
        if entry is None:
            shape.append(1)
            continue
        length = x.shape[len(spans)]
        if isinstance(entry, slice):
            spans.append(entry.indices(length))
            shape.append(len(range(*spans[-1])))
        elif -length <= entry < length:
            spans.append((entry % length, entry % length + 1, 1))
        else:
            raise IndexError(f"index {entry} is out of range for dimension {len(spans)}, of length {length}")
    part = x if spans == [(0, length, 1) for length in x.shape] else _slice(x, spans)
    return part if part is not x and part.shape == tuple(shape) else part.reshape(shape)


def _expanded(index: Any, ndim: int) -> list[Any]:
    """The index with Python integers, and with a slice for each dimension that it leaves out."""
    entries = []
    for entry in index if isinstance(index, tuple) else (index,):
        if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
            entry = operator.index(entry)
        elif not (entry is None or entry is ... or isinstance(entry, slice)):
            raise TypeError("an index may hold integers, slices, None and '...'; to gather, use take_along_axis")
        entries.append(entry)
    spare = ndim - sum(entry is not None and entry is not ... for entry in entries)
    if spare < 0 or entries.count(...) > 1:
        raise IndexError(f"an index may cover at most the tensor's {ndim} dimension(s), with at most one '...'")
    gap = entries.index(...) if ... in entries else len(entries)
    return entries[:gap] + [slice(None)] * spare + entries[gap + 1 :]


OPS = [getitem, _slice, _unslice]
