"""Reading at integer indices, and adding at them.

A table that is split along an indexed dimension is never gathered: each rank supplies its own entries of a partial sum.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.core import (
    ALL_DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    Factors,
    Meta,
    SelectedRows,
    Tensor,
    arithmetic_dtype,
    composite,
    op,
    ops,
    placeholder,
    tiling_of,
)
from shardwise.dist import Tiling
from shardwise.kernels import Array
from shardwise.kernels.ops import gather
from shardwise.kernels.ops.elementwise import convert
from shardwise.plugins.axes import one_axis, resized, term
from shardwise.plugins.basic.placing import reshard_to
from shardwise.plugins.halves import widens_on_cpu

_INDICES = np.array([[2, 0], [1, 1], [-1, 0], [0, 2], [2, 2]])
_COLUMNS = np.array([3, -4])


def require_integers(*indices: Meta | Tensor, name: str = "indices") -> None:
    if any(index.dtype.kind not in "iu" for index in indices):
        raise TypeError(f"{name} must be integers; convert with astype()")


def blank(tiling: Tiling, like: Tensor) -> Tensor:
    """An operand that only lends its layout, so that a rank builds just its own part of a table's gradient."""
    return placeholder(tiling.with_partial(()), like.dtype, device=like.device)


def _zero_filled(x: Meta) -> dict[str, Any]:
    """How the ranks' zero-filled results combine. Booleans cannot hold a partial sum."""
    return {"combine": "max"} if x.dtype.kind == "b" else {"linear": "x"}


def _terms(table: Meta, indices: list[Meta], axis: int) -> tuple[list[str], list[str], list[str]]:
    """The terms of the table and of its entries, and the indexed factors."""
    names, end = term(table.ndim), axis + len(indices)
    return names, [*names[:axis], "...", *names[end:]], names[axis:end]


def _entries_shape(table: Meta | Tensor, indices: Sequence[Meta | Tensor], axis: int) -> tuple[int, ...]:
    require_integers(*indices)
    try:
        shape = np.broadcast_shapes(*(index.shape for index in indices))
    except ValueError:
        raise IndexError("the index arrays must broadcast to one shape") from None
    if 0 in table.shape[axis : axis + len(indices)] and 0 not in shape:
        raise IndexError("an empty dimension has no entry to name")
    return table.shape[:axis] + shape + table.shape[axis + len(indices) :]


def _gather_rule(x: Meta, indices: list[Meta], axis: int, are_ids: bool, widens: bool) -> Factors:
    table, entries, indexed = _terms(x, indices, axis)
    return Factors(([table, ["..."]], [entries]), pinned=indexed, **_zero_filled(x))


@op(
    spmd=_gather_rule,
    constant="indices",
    samples=[((3, 4), [_INDICES % 3], 0, True), ((2, 3, 4), [_INDICES, _COLUMNS], 1, False)],
)
def _gather(x: Meta, indices: list[Meta], axis: int, are_ids: bool, widens: bool = False) -> Meta:
    """If it `widens`, 16-bit entries come as float32. A cast afterwards would round their gradient."""
    return Meta(_entries_shape(x, indices, axis), arithmetic_dtype(x.dtype) if widens else x.dtype)


@_gather.kernel("cpu cuda", dtypes=ALL_DTYPES + HALVES)
def _gather_kernel(
    x: Array, indices: list[Array], axis: int, are_ids: bool, widens: bool, out: Array, boxes: Any
) -> None:
    entries = out if out.dtype == x.dtype else np.empty(out.shape, x.dtype, like=out)
    gather.take(x, indices, axis, are_ids, boxes.x, entries)
    if entries is not out:
        convert(entries, out)


@_gather.grad
def _(grad: Tensor, x: Tiling, indices: list[Tensor], axis: int, are_ids: bool) -> Tensor:
    return _scatter(grad, indices, blank(x, grad), axis, are_ids)


def _scatter_rule(values: Meta, indices: list[Meta], like: Meta, axis: int, are_ids: bool) -> Factors:
    table, entries, indexed = _terms(like, indices, axis)
    return Factors(([entries, ["..."], table], [table]), pinned=indexed, summed="...", linear="values")


@op(
    spmd=_scatter_rule,
    constant="indices like",
    samples=[((5, 2, 4), [_INDICES % 3], (3, 4), 0, True), ((2, 5, 2), [_INDICES, _COLUMNS], (2, 3, 4), 1, False)],
)
def _scatter(values: Meta, indices: list[Meta], like: Meta, axis: int, are_ids: bool) -> Meta:
    """Zeros of the shape of `like`, with `values` added where `_gather` would read."""
    if values.shape != _entries_shape(like, indices, axis):
        raise ValueError("there must be one value for each index")
    return Meta(like.shape, values.dtype)


@widens_on_cpu(_scatter, dtypes=FLOATS + INTEGERS, strided=True)
def _(values: Array, indices: list[Array], like: Array, axis: int, are_ids: bool, out: Array, boxes: Any) -> None:
    gather.add(values, indices, axis, are_ids, boxes.out, out)


_scatter.grad(lambda grad, indices, axis, are_ids: _gather(grad, indices, axis, are_ids))


@op(spmd=_gather_rule, constant="indices", samples=[((3, 4), [_INDICES % 3], 0, True)])
def _gather_sparsely(x: Meta, indices: list[Meta], axis: int, are_ids: bool, widens: bool = False) -> Meta:
    """`_gather` of rows by their ids, whose gradient lists only those rows."""
    return Meta(_entries_shape(x, indices, axis), arithmetic_dtype(x.dtype) if widens else x.dtype)


_gather_sparsely.kernel("cpu cuda", dtypes=FLOATS + HALVES)(_gather_kernel)


@_gather_sparsely.grad
def _(grad: Tensor, x: Meta, indices: list[Tensor]) -> SelectedRows:
    (ids,) = indices
    return SelectedRows(ids.flatten(), grad.reshape(ids.size, *x.shape[1:]), x.shape[0])


def looked_up(
    x: Tensor, indices: list[Tensor], axis: int, are_ids: bool = False, sparse: bool = False, widens: bool = False
) -> Tensor:
    """`x` at `indices`, which broadcast and cover the dimensions from `axis` on."""
    entries = (_gather_sparsely if sparse else _gather)(x, indices, axis, are_ids, widens)
    tiling = target = tiling_of(entries)
    # Where one mesh axis splits both the table and the indices, the sum is scattered so that the batch stays split.
    for index in indices if tiling.layout.partial else ():
        last = entries.ndim - (x.ndim - axis - len(indices))
        for dim, axes in enumerate(tiling_of(index).layout.splits, last - index.ndim):
            if shared := [a for a in axes if a in target.layout.partial]:
                target = target.with_dim(dim, (*target.layout.splits[dim], *shared))
                target = target.with_partial({*target.layout.partial} - {*shared})
    return entries if target is tiling else reshard_to(entries, target)


@composite(samples=[((3, 4), _INDICES), ((4, 3, 2), _INDICES, 1), ((3, 4), np.array(1), -1)])
def take(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    """The entries `indices` along `axis`, by default of the flattened tensor."""
    return looked_up(x.flatten(), [indices], 0) if axis is None else looked_up(x, [indices], one_axis(axis, x.ndim))


@composite(samples=[((3, 4), _INDICES, (5, 2, 4)), ((2, 4), _COLUMNS, (2,), 1)])
def index_add(x: Tensor, indices: Tensor, values: Tensor, axis: int = 0) -> Tensor:
    """`x` with `values` added at the entries that `take` would read. Repeated indices add up."""
    axis = one_axis(axis, x.ndim)
    terms = ops.broadcast_to(_addable(values, x), _entries_shape(x, [indices], axis))
    return x + _scatter(terms, [indices], blank(tiling_of(x), x), axis, False)


def _addable(values: Tensor, x: Tensor) -> Tensor:
    if x.dtype.kind == "b" or (x.dtype.kind in "iu" and values.dtype.kind not in "biu"):
        raise TypeError("x must be floats, or integers if the values are; convert with astype()")
    return values if values.dtype == x.dtype else values.astype(x.dtype)


def _line_terms(ndim: int, axis: int) -> tuple[list[str], list[str]]:
    """The terms of the table, whose lines have the factor v, and of the indices."""
    table = term(ndim)
    table[axis] = "v"
    return table, term(ndim)


def _along_rule(x: Meta, indices: Meta, axis: int) -> Factors:
    table, entries = _line_terms(x.ndim, axis)
    return Factors(([table, entries], [entries]), pinned="v", **_zero_filled(x))


def _along_shape(x: Meta | Tensor, indices: Meta | Tensor, axis: int) -> tuple[int, ...]:
    require_integers(indices)
    if indices.ndim != x.ndim:
        raise ValueError("indices must have as many dimensions as x")
    return np.broadcast_shapes(resized(x.shape, axis, 1), indices.shape)


@op(spmd=_along_rule, constant="indices", samples=[((5, 3), _INDICES), ((3, 1), _INDICES, 0), ((5, 3), _INDICES[:1])])
def take_along_axis(x: Meta, indices: Meta, axis: int = -1) -> Meta:
    """The entries of each line along `axis` that the same line of `indices` names. Other dimensions broadcast."""
    return Meta(_along_shape(x, indices, axis), x.dtype)


@take_along_axis.kernel("cpu cuda", dtypes=ALL_DTYPES + HALVES)
def _(x: Array, indices: Array, axis: int, out: Array, boxes: Any) -> None:
    gather.take_along_axis(x, indices, axis, boxes.x, out)


@take_along_axis.grad
def _(grad: Tensor, x: Tiling, indices: Tensor, axis: int) -> Tensor:
    return _add_along_axis(grad, indices, blank(x, grad), axis)


def _add_along_rule(values: Meta, indices: Meta, like: Meta, axis: int) -> Factors:
    table, entries = _line_terms(values.ndim, axis)
    return Factors(([entries, entries, table], [table]), pinned="v", summed=[entries[axis]], linear="values")


@op(spmd=_add_along_rule, constant="indices like", samples=[((5, 2), _INDICES, (5, 3), 1)])
def _add_along_axis(values: Meta, indices: Meta, like: Meta, axis: int) -> Meta:
    """Zeros with the lines of `like` along `axis`, to which `values` are added at `indices`."""
    return Meta(resized(values.shape, axis, like.shape[axis]), values.dtype)


@widens_on_cpu(_add_along_axis, dtypes=FLOATS + INTEGERS, strided=True)
def _(values: Array, indices: Array, like: Array, axis: int, out: Array, boxes: Any) -> None:
    gather.add_along_axis(values, indices, axis, boxes.out, out)


_add_along_axis.grad(lambda grad, indices, axis: take_along_axis(grad, indices, axis))


@composite(samples=[((5, 3), _INDICES, (5, 2)), ((3, 2), _INDICES, (), 0)])
def scatter_add(x: Tensor, indices: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    """`x` with `values` added at the entries that `take_along_axis` would read. Repeated indices add up."""
    shape = _along_shape(x, indices, axis)
    if resized(shape, axis, 0) != resized(x.shape, axis, 0):
        raise ValueError(f"along the other axes than {axis}, each length of indices must be that of x, or 1")
    terms = ops.broadcast_to(_addable(values, x), shape)
    return x + _add_along_axis(terms, indices, blank(tiling_of(x), x), axis)


OPS = [take, take_along_axis, index_add, scatter_add, _gather, _gather_sparsely, _scatter, _add_along_axis]
