"""Reading by index, and the adding by index that is its gradient.

An array may be one block of a larger table, which its `box` locates. An entry that it lacks reads as zero, and what is
added to such an entry is dropped, so the blocks' results add up to the whole table's.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import around, bits, contiguous, spread


def take(x: Array, indices: Sequence[Array], axis: int, are_ids: bool, box: Any, out: Array) -> None:
    """`indices` broadcast, and name entries of the dimensions from `axis` on. Unlike them, ids are never negative."""
    rows, table, result = _rows(x, indices, axis, are_ids, box, out)
    backend(out).gather.take_rows(bits(table), rows, bits(result))


def add(values: Array, indices: Sequence[Array], axis: int, are_ids: bool, box: Any, out: Array) -> None:
    rows, table, terms = _rows(out, indices, axis, are_ids, box, contiguous(values))
    backend(out).gather.sum_rows(terms, rows, table)


def take_along_axis(x: Array, indices: Array, axis: int, box: Any, out: Array) -> None:
    shape = list(out.shape)
    shape[axis] = x.shape[axis]
    take_lines(spread(x, tuple(shape)), _positions(indices, out, axis, box), axis, out)


def take_lines(x: Array, positions: Array, axis: int, out: Array) -> None:
    """For local `positions` that have the shape of `out`."""
    backend(out).gather.take_lines(bits(around(x, axis)), around(positions, axis), bits(around(out, axis)))


def add_along_axis(values: Array, indices: Array, axis: int, box: Any, out: Array) -> None:
    positions = _positions(indices, values, axis, box)
    backend(out).gather.sum_lines(around(contiguous(values), axis), around(positions, axis), around(out, axis))


def _local(indices: Array, dim: int, are_ids: bool, box: Any) -> Array:
    """Flat, and counted from the block's start."""
    length, what = box.global_shape[dim], "id" if are_ids else "index"
    return backend(indices).indices.localized(indices, 0 if are_ids else -length, length, box.start[dim], what)


def _positions(indices: Array, like: Array, axis: int, box: Any) -> Array:
    return _local(spread(indices, like.shape), axis, False, box).reshape(like.shape)


def _rows(
    table: Array, indices: Sequence[Array], axis: int, are_ids: bool, box: Any, entries: Array
) -> tuple[Array, Array, Array]:
    """Each entry's row in the table, and both arrays as [before, rows, after]."""
    end = axis + len(indices)
    shape = entries.shape[axis : entries.ndim - (table.ndim - end)]
    rows = _local(spread(indices[0], shape), axis, are_ids, box)
    for dim in range(axis + 1, end):
        inner = _local(spread(indices[dim - axis], shape), dim, are_ids, box)
        rows = np.where((inner >= 0) & (inner < table.shape[dim]), rows * table.shape[dim] + inner, -1)
    before, after = math.prod(table.shape[:axis]), math.prod(table.shape[end:])
    height = math.prod(table.shape[axis:end])
    return rows, table.reshape(before, height, after), entries.reshape(before, rows.size, after)
