"""Rotary embeddings, on 4-D arrays."""

from typing import Any

from shardwise.kernels.runtime.jit import Array, compiled


@compiled
def rotate(x: Array, table: Array, out: Array, interleaved: bool, sign: Any) -> None:
    pairs, real = x.shape[3] // 2, x.dtype.type
    for batch in range(x.shape[0]):
        for head in range(x.shape[1]):
            rows = table[batch % table.shape[0], head % table.shape[1]]
            for token in range(x.shape[2]):
                line, turned, row = x[batch, head, token], out[batch, head, token], rows[min(token, len(rows) - 1)]
                if not interleaved:  # each form is spelt out, so that it vectorises
                    for k in range(pairs):
                        cos, sin, a, b = real(row[k]), sign * real(row[pairs + k]), line[k], line[pairs + k]
                        turned[k], turned[pairs + k] = a * cos - b * sin, a * sin + b * cos
                else:
                    for k in range(pairs):
                        cos, sin, a, b = real(row[k]), sign * real(row[pairs + k]), line[2 * k], line[2 * k + 1]
                        turned[2 * k], turned[2 * k + 1] = a * cos - b * sin, a * sin + b * cos
