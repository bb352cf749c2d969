"""Reading and adding by index, in arrays of [before, indexed, after]. What is out of range reads as zero."""

import numpy as np
from numba import cuda

from shardwise.kernels.cuda.jit import CudaKernel
from shardwise.kernels.runtime.jit import Array


def take_rows(table: Array, rows: Array, out: Array) -> None:
    _take_rows.each(out.size, table, rows, out)


def add_rows(values: Array, rows: Array, table: Array) -> None:
    """Sorted, the terms of a row are neighbours, and one thread for each column adds them in their order."""
    if values.size:
        _add_rows.each(values.size, values, rows, np.argsort(rows, kind="stable"), table)


def take_lines(x: Array, positions: Array, out: Array) -> None:
    take_rows(x.reshape(1, x.size, 1), _flat(positions, x), out.reshape(1, out.size, 1))


def sum_rows(values: Array, rows: Array, table: Array) -> None:
    table.fill(0)
    add_rows(values, rows, table)


def sum_lines(values: Array, positions: Array, out: Array) -> None:
    sum_rows(values.reshape(1, values.size, 1), _flat(positions, out), out.reshape(1, out.size, 1))


def _flat(positions: Array, lines: Array) -> Array:
    flat = np.empty(positions.size, np.int64, like=positions)
    _flatten.each(flat.size, positions.ravel(), positions.shape[1], lines.shape[1], lines.shape[2], flat)
    return flat


@CudaKernel
def _flatten(positions: Array, count: int, length: int, after: int, out: Array) -> None:
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        position = positions[i]
        out[i] = (i // after // count * length + position) * after + i % after if 0 <= position < length else -1


@CudaKernel
def _take_rows(table: Array, rows: Array, out: Array) -> None:
    after = out.shape[2]
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        outer, j, k = i // after // rows.size, i // after % rows.size, i % after
        out[outer, j, k] = table[outer, rows[j], k] if 0 <= rows[j] < table.shape[1] else out.dtype.type(0)


@CudaKernel
def _add_rows(values: Array, rows: Array, order: Array, table: Array) -> None:
    after = values.shape[2]
    for i in range(cuda.grid(1), values.size, cuda.gridsize(1)):
        outer, j, k = i // after // rows.size, i // after % rows.size, i % after
        row = rows[order[j]]
        if 0 <= row < table.shape[1] and (j == 0 or rows[order[j - 1]] != row):
            total = table[outer, row, k]
            while j < rows.size and rows[order[j]] == row:
                total = table.dtype.type(total + values[outer, order[j], k])
                j += 1
            table[outer, row, k] = total
