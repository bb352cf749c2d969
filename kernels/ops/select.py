"""The best entries of each line, and its order. NaN counts as the best, and ties go to the lower index."""

import numpy as np

from shardwise.kernels import cpu
from shardwise.kernels.ops.gather import take_lines
from shardwise.kernels.ops.lines import rows_along, writing_rows_along
from shardwise.kernels.runtime.devices import backend, is_meta
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import bits, contiguous, rows


def best_indices(x: Array, axis: int, largest: bool, indices: Array) -> None:
    """Fill `indices`, best first; its length along `axis` is k."""
    if is_meta(x):
        return
    if largest and indices.shape[axis] > backend(x).select.MOST_SELECTED:
        indices[...] = _order(x, axis, True)[*[slice(None)] * (axis % x.ndim), : indices.shape[axis]]
        return
    with writing_rows_along(indices, axis) as result:
        backend(x).select.best_indices(rows_along(x, axis), bool(largest), result)


def top_k(x: Array, axis: int, values: Array, indices: Array) -> None:
    loops = backend(x)
    if axis % x.ndim == x.ndim - 1 and indices.shape[-1] <= loops.select.MOST_SELECTED:  # as a router's, at each token
        lines, best = rows(x), rows(indices)
        loops.select.best_indices(lines, True, best)
        loops.gather.take_lines(bits(lines)[..., None], best[..., None], bits(rows(values))[..., None])
        return
    best_indices(x, axis, True, indices)
    take_lines(x, indices, axis, values)


def sort(x: Array, axis: int, descending: bool, values: Array, indices: Array) -> None:
    if backend(x) is cpu and x.dtype == np.float32 and x.shape[axis] <= 2**32:
        with writing_rows_along(indices, axis) as result:
            cpu.select.order(rows_along(x, axis), descending, result)
    else:
        indices[...] = _order(x, axis, descending)
    take_lines(contiguous(x), indices, axis, values)


def _order(x: Array, axis: int, descending: bool) -> Array:
    """Stable in either direction: a descending order is that of the reversed line, reversed."""
    if not x.size:
        return np.empty(x.shape, np.int64, like=x)
    if x.ndim == 1:  # CuPy sorts a vector by its bits, which puts a negative NaN first
        return _order(x[None], 1, descending)[0]
    if descending:
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    return np.argsort(x, axis, kind="stable")
