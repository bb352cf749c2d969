"""The copy that a save with wait=False writes. Its memory serves the next, since fresh pages cost more than copying."""

import math
from functools import partial

import numpy as np

from shardwise._training.checkpoint.files import Block
from shardwise.dist.layout.tiling import Array

_ALIGNMENT = 64

_spare: list[Array] = []  # at most one buffer, and never one that is still being written


class Snapshot:
    """`blocks` are copies on the host, which last until `give_back`."""

    def __init__(self, blocks: dict[str, Block]) -> None:
        sizes = [-(-math.prod(x.shape) * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for x in blocks.values()]
        if _spare and _spare[0].size < sum(sizes):
            _spare.clear()
        self._buffer = _spare.pop() if _spare else np.empty(sum(sizes), np.uint8)
        self.blocks: dict[str, Block] = {}
        offset = 0
        for (key, block), size in zip(blocks.items(), sizes, strict=True):
            copy: Array = np.ndarray(block.shape, block.dtype, self._buffer.data, offset)
            np.copyto(copy, block.values())
            self.blocks[key], offset = block._replace(values=partial(np.asarray, copy)), offset + size

    def give_back(self) -> None:
        _spare[:] = [self._buffer]
