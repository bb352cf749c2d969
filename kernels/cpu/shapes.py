"""Views that give the loops a fixed number of dimensions, so that each is compiled once per dtype."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shardwise.kernels.jit import Array

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def rows(array: Array) -> Array:
    """As [everything else, last dimension]. Unlike `reshape(-1, n)`, it accepts n = 0."""
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def around(array: Array, axis: int) -> Array:
    """As [before, axis, after]."""
    axis %= array.ndim
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))


def rows_along(array: Array, axis: int) -> Array:
    """The lines along `axis` as contiguous rows; a copy unless it is the last."""
    return rows(np.ascontiguousarray(array.swapaxes(axis, -1)))


@contextmanager
def writing_rows_along(out: Array, axis: int) -> Iterator[Array]:
    """Rows in the order of `rows_along`, which end up in `out`."""
    lines = out.swapaxes(axis, -1)
    buffer = lines if lines.flags.c_contiguous else np.empty(lines.shape, lines.dtype)
    yield rows(buffer)
    if buffer is not lines:
        lines[...] = buffer


def bits(array: Array) -> Array:
    """Copying needs only the size of an element, so one loop serves all dtypes of that size."""
    return array.view(_UNSIGNED[array.itemsize])


def spread(array: Array, shape: tuple[int, ...]) -> Array:
    """A contiguous array, broadcast to `shape` and still contiguous."""
    return array if array.shape == shape else np.broadcast_to(array, shape).copy()


def checked_indices(indices: Array, low: int, high: int, what: str, ignored: int | None = None) -> Array:
    """`indices` as flat int64, once all but `ignored` are known to be in [low, high). The loops check no bounds."""
    flat = indices.ravel()
    if flat.size and (flat.min() < low or flat.max() >= high):
        wrong = [index for index in flat[(flat < low) | (flat >= high)].tolist() if index != ignored]
        if wrong:
            raise IndexError(f"{what} {wrong[0]} is out of range; each must be at least {low} and below {high}")
    return flat.astype(np.int64, copy=False)
