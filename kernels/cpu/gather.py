"""Reading and adding by index, in arrays of [before, indexed, after]. What is out of range reads as zero."""

from shardwise.kernels.runtime.jit import Array, compiled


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
def take_lines(x: Array, positions: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                if 0 <= positions[i, j, k] < x.shape[1]:
                    out[i, j, k] = x[i, positions[i, j, k], k]
                else:
                    out[i, j, k] = 0


@compiled
def add_lines(values: Array, positions: Array, out: Array) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            for k in range(values.shape[2]):
                if 0 <= positions[i, j, k] < out.shape[1]:
                    out[i, positions[i, j, k], k] += values[i, j, k]
