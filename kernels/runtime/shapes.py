"""Views that give the loops a fixed number of dimensions, so that each is compiled once per dtype."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise.kernels.runtime.jit import Array

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def contiguous(array: Array) -> Array:
    """Unlike `np.ascontiguousarray`, it leaves an array on its device."""
    return array if array.flags.c_contiguous else array.copy()


def filled(shape: int | tuple[int, ...], value: Any, dtype: DTypeLike, like: Array) -> Array:
    """On the device of `like`. `np.full` would hand CuPy an argument that it lacks."""
    array = np.empty(shape, dtype, like=like)
    array.fill(value)
    return array


def rows(array: Array) -> Array:
    """View an array as [everything else, last dimension]. Unlike `reshape(-1, n)`, it accepts n = 0."""
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def around(array: Array, axis: int) -> Array:
    """As [before, axis, after]."""
    axis %= array.ndim
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))


def bits(array: Array) -> Array:
    """Copying needs only the size of an element, so one loop serves all dtypes of that size."""
    return array.view(_UNSIGNED[array.itemsize])


def spread(array: Array, shape: tuple[int, ...]) -> Array:
    """A contiguous array, broadcast to `shape` and still contiguous."""
    return array if array.shape == shape else np.broadcast_to(array, shape).copy()
