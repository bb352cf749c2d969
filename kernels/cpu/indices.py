"""Checking indices, since the loops that use them check no bounds."""

import numpy as np

from shardwise.kernels.runtime.jit import Array, compiled


def checked(indices: Array, low: int, high: int, what: str, ignored: int | None = None) -> Array:
    """`indices` as flat int64, once all but `ignored` are known to be in [low, high)."""
    flat = indices.ravel()
    if flat.size and (flat.min() < low or flat.max() >= high):
        wrong = [index for index in flat[(flat < low) | (flat >= high)].tolist() if index != ignored]
        if wrong:
            raise IndexError(f"{what} {wrong[0]} is out of range; each must be at least {low} and below {high}")
    return flat.astype(np.int64, copy=False)


def localized(indices: Array, low: int, length: int, start: int, what: str) -> Array:
    """Checked and flat, with negative ones counted from the end, and then all from `start`."""
    local = np.empty(indices.size, np.int64)
    if not _localize(indices.ravel(), low, length, start, local):
        checked(indices, low, length, what)  # raises, naming the culprit
    return local


@compiled
def _localize(indices: Array, low: int, length: int, start: int, out: Array) -> bool:
    valid = True
    for i in range(indices.size):
        valid &= (indices[i] >= low) & (indices[i] < length)
        index = np.int64(indices[i])
        out[i] = (index + length if index < 0 else index) - start
    return valid
