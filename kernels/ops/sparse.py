"""Adding up the repeated rows of a sparse operand, (rows, value, height). Sums of 16-bit floats are float32."""

import math
from typing import Any

import numpy as np

from shardwise.kernels.cpu.halves import FLOAT32, converted
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array


def dense(x: Any) -> Array:
    return _added(x.rows, x.value, x.height)


def merged(x: Any) -> tuple[Array, Array]:
    """The distinct rows, ascending, and the value of each. Its cost does not depend on the height."""
    rows, positions = np.unique(x.rows, return_inverse=True)
    return rows, _added(positions, x.value, rows.size)


def upcast(array: Array) -> Array:
    """`array`, or a float32 copy if it holds 16-bit floats, which numba lacks."""
    if array.itemsize != 2:
        return array
    return converted(array, FLOAT32) if isinstance(array, np.ndarray) else array.astype(FLOAT32)


def _added(rows: Array, value: Array, height: int) -> Array:
    value, width = upcast(value), math.prod(value.shape[1:])
    total = np.zeros((height, *value.shape[1:]), value.dtype, like=value)
    backend(value).gather.add_rows(value.reshape(1, rows.size, width), rows, total.reshape(1, height, width))
    return total
