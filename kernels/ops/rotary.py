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
    arrays = [each.reshape(-1, *(1, 1, *each.shape)[-3:]) for each in (x, table.astype(np.float64, copy=False), out)]
    backend(out).rotary.rotate(*arrays, bool(interleaved), x.dtype.type(-1 if backwards else 1))
