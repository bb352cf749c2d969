"""Turning pairs of features by a table of cosines and then sines, which broadcasts against them."""

import numpy as np

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import spread


def rotate(x: Array, table: Array, interleaved: bool, backwards: bool, out: Array) -> None:
    if not out.size:
        return
    if x.ndim > 4:
        table = spread(table, x.shape[:-3] + (1, 1, *table.shape)[-3:])
    if x.ndim != 4:
        x, out = _in_4d(x), _in_4d(out)
    table = _in_4d(table if table.itemsize == 8 else table.astype(np.float64))
    backend(out).rotary.rotate(x, table, out, bool(interleaved), x.dtype.type(-1 if backwards else 1))


def _in_4d(array: Array) -> Array:
    return array.reshape(-1, *(1, 1, *array.shape)[-3:])
