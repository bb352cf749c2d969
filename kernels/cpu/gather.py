"""Reading and adding by index, in arrays of [before, indexed, after]. What is out of range reads as zero."""

import numpy as np

from shardwise.kernels.runtime.jit import Array, compiled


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
