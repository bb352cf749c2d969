"""64-bit hashes of whole arrays, by which ranks tell whether they hold the same values."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from shardwise.dist.devices import CPU, device_of, to_device
from shardwise.dist.layout.tiling import Array

_BLOCK_BYTES = 2**22  # the most that is copied at a time


@lru_cache(maxsize=4096)
def stable_hash(text: str) -> int:
    """A 64-bit hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def fingerprint(*arrays: Array) -> int:
    """A hash of every element's bits, whatever the strides. Arrays on a GPU stay there, and cost one wait in all."""
    if len(arrays) == 1 and type(arrays[0]) is np.ndarray and arrays[0].flags.c_contiguous:
        return xxh3_64_intdigest(_bytes(arrays[0]))
    state, on_gpu = xxh3_64(), []
    for array in arrays:
        for block in _blocks(array):
            if device_of(block) == CPU:
                state.update(_bytes(block))
            else:
                on_gpu.append(_weighted_sum(block))
    if on_gpu:
        state.update(_bytes(to_device(np.stack(on_gpu), CPU)))
    return state.intdigest()


def _blocks(array: Array) -> Iterator[Array]:
    """The array in parts, in order. A broadcast or a sliding window may be far larger than the memory behind it."""
    if array.nbytes <= _BLOCK_BYTES or not array.ndim:
        yield array
    elif len(array) == 1:
        yield from _blocks(array[0, ...])
    else:
        yield from _blocks(array[: len(array) // 2])
        yield from _blocks(array[len(array) // 2 :])


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _weighted_sum(block: Array) -> Array:
    """Integers wrap, so the order of the sum is free. The weights are odd, so a change of any one element shows."""
    bits = block.ravel().view(f"u{block.itemsize}").astype(np.uint64)
    return (bits * np.arange(1, 2 * bits.size, 2, dtype=np.uint64, like=bits)).sum()
