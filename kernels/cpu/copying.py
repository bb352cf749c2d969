"""Copying between arrays whose dimensions lie in different orders.

NumPy moves one element at a time, and so uses a cache line for just one. This transposes square tiles in registers.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from shardwise.kernels.cpu.vectors import VECTOR_BYTES, Emitter, Matrix
from shardwise.kernels.runtime.jit import Array, strided
from shardwise.kernels.runtime.shapes import bits

_FEWEST = 2**16  # elements; fewer stay in the cache, and would not repay the compiling
_SMALLEST_MATRIX = 2**12  # each takes a call
_BLOCK = 64  # rows and columns, whose cache lines are used up before the next block's are read


def contiguous(x: Array) -> Array:
    """`x` itself, if it is C-contiguous."""
    if x.flags.c_contiguous:
        return x
    out = np.empty(x.shape, x.dtype)
    copy(x, out)
    return out


def copy(x: Array, out: Array) -> None:
    """`out[...] = x`, for arrays of one shape and dtype."""
    x, out = bits(x), bits(out)  # NumPy is slow to copy bfloat16
    if x.size >= _FEWEST and x.itemsize > 1:
        across, down = _dense_dimension(x), _dense_dimension(out)
        if across is not None and down not in (None, across) and x.shape[down] * x.shape[across] >= _SMALLEST_MATRIX:
            x, out = np.moveaxis(x, (down, across), (-2, -1)), np.moveaxis(out, (across, down), (-2, -1))
            for index in np.ndindex(x.shape[:-2]):
                _transpose(x[index], out[index])
            return
    out[...] = x


def _dense_dimension(x: Array) -> Any:
    """The one whose elements are neighbours in memory, if they fill a vector; or else None."""
    dense = (dim for dim, stride in enumerate(x.strides) if stride == x.itemsize)
    return next((dim for dim in dense if x.shape[dim] * x.itemsize >= VECTOR_BYTES), None)


@intrinsic
def _transpose_tile(typing: Any, x: Any, out: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code, (row, column) = Emitter(context, builder, x.dtype), values[2:]
        source, target = Matrix(code, x, values[0]), Matrix(code, out, values[1])
        rows = [code.load(source.at(row, column, down)) for down in range(code.lanes)]
        for down, vector in enumerate(code.transposed(rows)):
            code.store(vector, target.at(column, row, down))
        return context.get_dummy_value()

    return types.none(x, out, types.intp, types.intp), generate


def _transpose_tiles(x: Array, out: Array) -> None:
    """The last tiles overlap their neighbours, so that all are whole."""
    (height, width), side = x.shape, VECTOR_BYTES // x.itemsize
    for left in range(0, width, _BLOCK):
        for top in range(0, height, _BLOCK):
            for column in range(left, min(left + _BLOCK, width), side):
                for row in range(top, min(top + _BLOCK, height), side):
                    _transpose_tile(x, out, min(row, height - side), min(column, width - side))


_transpose = strided(_transpose_tiles, reads=1)
