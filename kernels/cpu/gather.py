"""Reading and adding by index, in arrays of [before, indexed, after]. What is out of range reads as zero."""

from functools import cache
from typing import Any

import numpy as np

from shardwise.kernels.cpu import halves
from shardwise.kernels.runtime.jit import Array, Function, compiled
from shardwise.kernels.runtime.shapes import bits


def take_rows(table: Array, rows: Array, out: Array) -> None:
    if out.shape[2] == 1:
        _take_entries(table[..., 0], rows[None], out[..., 0])
    else:
        _take_rows(table, rows, out)


def add_rows(values: Array, rows: Array, table: Array) -> None:
    if table.shape[2] == 1:
        _add_entries(values[..., 0], rows[None], table[..., 0])
    else:
        _add_rows(values, rows, table)


def take_lines(x: Array, positions: Array, out: Array) -> None:
    if out.shape[2] == 1:
        _take_entries(x[..., 0], positions[..., 0], out[..., 0])
    else:
        _take_lines(x, positions, out)


def add_lines(values: Array, positions: Array, out: Array) -> None:
    if out.shape[2] == 1:
        _add_entries(values[..., 0], positions[..., 0], out[..., 0])
    else:
        _add_lines(values, positions, out)


def sum_rows(values: Array, rows: Array, table: Array) -> None:
    """`add_rows` onto zeros. Either array may hold 16-bit floats, whose sums are rounded once."""
    if not halves.has_halves(values, table):
        table.fill(0)
        add_rows(values, rows, table)
    elif table.shape[2] == 1:
        sum_lines(values, np.broadcast_to(rows[:, None], values.shape).copy(), table)
    else:
        _row_summer(values.dtype, table.dtype)(halves.as_bits(values), rows, halves.as_bits(table))


def sum_lines(values: Array, positions: Array, out: Array) -> None:
    """As `sum_rows`, for `add_lines`."""
    if values.shape[1] == 1 and values.dtype == out.dtype and halves.has_halves(out):  # a lone term needs no rounding
        values, out = bits(values), bits(out)
    for block in halves.blocks(out) if halves.has_halves(values, out) else [slice(None)]:
        totals = halves.unrounded(part := out[block])
        totals.fill(0)
        add_lines(halves.widened(values[block]), positions[block], totals)
        if totals is not part:
            halves.convert(totals, part)


@cache
def _row_summer(source: np.dtype[Any], target: np.dtype[Any]) -> Function:
    read, write = halves.reader(source), halves.writer(target)

    def sum_each_row(values: Array, rows: Array, table: Array) -> None:
        # Each row's terms are linked in their order, so that no float32 copy of the table is needed.
        first, following = np.full(table.shape[1], -1), np.empty(rows.size, np.int64)
        for i in range(rows.size - 1, -1, -1):
            if 0 <= rows[i] < first.size:
                following[i], first[rows[i]] = first[rows[i]], i
        totals = np.zeros(table.shape[2], np.float32)
        for outer in range(table.shape[0]):
            for row in range(first.size):
                i = first[row]
                if i < 0:
                    for k in range(totals.size):
                        table[outer, row, k] = 0
                    continue
                while i >= 0:
                    source = values[outer, i]
                    for k in range(totals.size):
                        totals[k] += read(source[k])
                    i = following[i]
                for k in range(totals.size):
                    table[outer, row, k], totals[k] = write(totals[k]), 0

    return compiled(sum_each_row)


@compiled
def _take_entries(x: Array, positions: Array, out: Array) -> None:
    """Along the last dimension, where an inner loop of one step would cost most. All lines may share `positions`."""
    for i in range(out.shape[0]):
        own = i if len(positions) > 1 else 0
        for j in range(out.shape[1]):
            at = np.uintp(positions[own, j])
            if at < np.uintp(x.shape[1]):
                out[i, j] = x[i, at]
            else:
                out[i, j] = 0


@compiled
def _add_entries(values: Array, positions: Array, out: Array) -> None:
    for i in range(values.shape[0]):
        own = i if len(positions) > 1 else 0
        for j in range(values.shape[1]):
            at = np.uintp(positions[own, j])
            if at < np.uintp(out.shape[1]):
                out[i, at] += values[i, j]


@compiled
def _take_rows(table: Array, rows: Array, out: Array) -> None:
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
def _add_rows(values: Array, rows: Array, table: Array) -> None:
    for outer in range(values.shape[0]):
        for i in range(rows.size):
            if 0 <= rows[i] < table.shape[1]:
                line, source = table[outer, rows[i]], values[outer, i]
                for k in range(line.size):
                    line[k] += source[k]


@compiled
def _take_lines(x: Array, positions: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                if 0 <= positions[i, j, k] < x.shape[1]:
                    out[i, j, k] = x[i, positions[i, j, k], k]
                else:
                    out[i, j, k] = 0


@compiled
def _add_lines(values: Array, positions: Array, out: Array) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            for k in range(values.shape[2]):
                if 0 <= positions[i, j, k] < out.shape[1]:
                    out[i, positions[i, j, k], k] += values[i, j, k]
