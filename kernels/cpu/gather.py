"""Reading by index, and the adding by index that is its gradient. Indices are checked before any loop runs.

An array may be one block of a larger table, which its `box` locates. An entry that it lacks reads as zero, and what is
added to such an entry is dropped, so the blocks' results add up to the whole table's.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.kernels.cpu.shapes import around, bits, checked_indices, spread
from shardwise.kernels.jit import Array, compiled


def take(x: Array, indices: Sequence[Array], axis: int, are_ids: bool, box: Any, out: Array) -> None:
    """`indices` broadcast, and name entries of the dimensions from `axis` on. Unlike them, ids are never negative."""
    rows, table, result = _rows(x, indices, axis, are_ids, box, out)
    take_rows(bits(table), rows, bits(result))


def add(values: Array, indices: Sequence[Array], axis: int, are_ids: bool, box: Any, out: Array) -> None:
    out.fill(0)
    rows, table, terms = _rows(out, indices, axis, are_ids, box, np.ascontiguousarray(values).reshape(values.shape))
    add_rows(terms, rows, table)


def take_along_axis(x: Array, indices: Array, axis: int, box: Any, out: Array) -> None:
    shape = list(out.shape)
    shape[axis] = x.shape[axis]
    take_lines(spread(x, tuple(shape)), _positions(indices, out, axis, box), axis, out)


def take_lines(x: Array, positions: Array, axis: int, out: Array) -> None:
    """For local `positions` that have the shape of `out`."""
    _take(bits(around(x, axis)), around(positions, axis), bits(around(out, axis)))


def add_along_axis(values: Array, indices: Array, axis: int, box: Any, out: Array) -> None:
    out.fill(0)
    positions = _positions(indices, values, axis, box)
    _add(around(np.ascontiguousarray(values), axis), around(positions, axis), around(out, axis))


def _local(indices: Array, dim: int, are_ids: bool, box: Any) -> Array:
    """Flat, and counted from the block's start."""
    length, local = box.global_shape[dim], np.empty(indices.size, np.int64)
    low = 0 if are_ids else -length
    if not _localize(indices.ravel(), low, length, box.start[dim], local):
        checked_indices(indices, low, length, "id" if are_ids else "index")  # raises, naming the culprit
    return local


@compiled
def _localize(indices: Array, low: int, length: int, start: int, out: Array) -> bool:
    valid = True
    for i in range(indices.size):
        valid &= (indices[i] >= low) & (indices[i] < length)
        index = np.int64(indices[i])
        out[i] = (index + length if index < 0 else index) - start
    return valid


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


@compiled
def take_rows(table: Array, rows: Array, out: Array) -> None:
    for outer in range(out.shape[0]):
        for i in range(rows.size):
            line = out[outer, i]
            if 0 <= rows[i] < table.shape[1]:
                source = table[outer, rows[i]]
                for k in range(line.size):
                    line[k] = source[k]
            else:
                for k in range(line.size):
                    line[k] = 0


@compiled
def add_rows(values: Array, rows: Array, table: Array) -> None:
    for outer in range(values.shape[0]):
        for i in range(rows.size):
            if 0 <= rows[i] < table.shape[1]:
                line, source = table[outer, rows[i]], values[outer, i]
                for k in range(line.size):
                    line[k] += source[k]


@compiled
def _take(x: Array, positions: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                if 0 <= positions[i, j, k] < x.shape[1]:
                    out[i, j, k] = x[i, positions[i, j, k], k]
                else:
                    out[i, j, k] = 0


@compiled
def _add(values: Array, positions: Array, out: Array) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            for k in range(values.shape[2]):
                if 0 <= positions[i, j, k] < out.shape[1]:
                    out[i, positions[i, j, k], k] += values[i, j, k]
