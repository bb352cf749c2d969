"""Rotary embeddings, on 4-D arrays of any strides. Pair k is the features `k * step` and `k * step + gap`."""

from typing import Any

from shardwise.kernels.runtime.jit import Array, strided


def _rotate(x: Array, table: Array, out: Array, step: int, gap: int, sign: Any) -> None:
    pairs, real = x.shape[3] // 2, x.dtype.type
    for batch in range(x.shape[0]):
        for head in range(x.shape[1]):
            for token in range(x.shape[2]):
                line, turned = x[batch, head, token], out[batch, head, token]
                row = table[batch % table.shape[0], head % table.shape[1], token % table.shape[2]]
                for k in range(pairs):
                    cos, sin, a, b = real(row[k]), sign * real(row[pairs + k]), line[k * step], line[k * step + gap]
                    turned[k * step], turned[k * step + gap] = a * cos - b * sin, a * sin + b * cos


rotate = strided(_rotate, reads=2)
