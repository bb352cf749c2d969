"""The lines along any axis as contiguous rows, which are all that the loops of softmax and sorting know."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shardwise.kernels import cpu
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import rows


def rows_along(array: Array, axis: int) -> Array:
    """A copy, unless they are contiguous rows already."""
    lines = array.swapaxes(axis, -1)
    if lines.flags.c_contiguous:
        return rows(lines)
    return rows(cpu.copying.contiguous(lines) if backend(array) is cpu else lines.copy())


@contextmanager
def writing_rows_along(out: Array, axis: int) -> Iterator[Array]:
    """Rows in the order of `rows_along`, which end up in `out`."""
    lines = out.swapaxes(axis, -1)
    if lines.flags.c_contiguous:
        yield rows(lines)
        return
    buffer = np.empty(lines.shape, lines.dtype, like=out)
    yield rows(buffer)
    if backend(out) is cpu:
        cpu.copying.copy(buffer, lines)
    else:
        lines[...] = buffer
