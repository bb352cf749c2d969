"""Reading by index, and the adding by index that is its gradient. Indices are checked before any loop runs."""

from shardwise.kernels.cpu.shapes import around, checked_indices, rows, spread
from shardwise.kernels.jit import Array, compiled


def take_rows(table: Array, ids: Array, first_row: int, height: int, out: Array) -> None:
    """`table` is the rows from `first_row` on, of `height` in all. A row that it lacks reads as zeros."""
    _take_rows(table, checked_indices(ids, 0, height, "id") - first_row, rows(out))


def add_rows(values: Array, ids: Array, first_row: int, height: int, table: Array) -> None:
    table.fill(0)
    _add_rows(rows(values), checked_indices(ids, 0, height, "id") - first_row, table)


def take_along_axis(x: Array, indices: Array, axis: int, out: Array) -> None:
    shape = list(out.shape)
    shape[axis] = x.shape[axis]
    _take(around(spread(x, tuple(shape)), axis), _positions(indices, out, axis, shape[axis]), around(out, axis))


def add_along_axis(values: Array, indices: Array, axis: int, out: Array) -> None:
    out.fill(0)
    _add(around(values, axis), _positions(indices, values, axis, out.shape[axis]), around(out, axis))


def _positions(indices: Array, like: Array, axis: int, length: int) -> Array:
    return around(checked_indices(spread(indices, like.shape), -length, length, "index").reshape(like.shape), axis)


@compiled
def _take_rows(table: Array, ids: Array, out: Array) -> None:
    for i in range(ids.size):
        line = out[i]
        if 0 <= ids[i] < table.shape[0]:
            source = table[ids[i]]
            for k in range(line.size):
                line[k] = source[k]
        else:
            for k in range(line.size):
                line[k] = 0


@compiled
def _add_rows(values: Array, ids: Array, table: Array) -> None:
    for i in range(ids.size):
        if 0 <= ids[i] < table.shape[0]:
            line = table[ids[i]]
            for k in range(line.size):
                line[k] += values[i, k]


@compiled
def _take(x: Array, positions: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                out[i, j, k] = x[i, positions[i, j, k], k]


@compiled
def _add(values: Array, positions: Array, out: Array) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            for k in range(values.shape[2]):
                out[i, positions[i, j, k], k] += values[i, j, k]
