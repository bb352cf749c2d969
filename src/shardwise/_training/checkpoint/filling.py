"""Giving a tensor or an array its saved values, without holding the old and the new ones at once."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
from numpy._core.multiarray import get_handler_name

from shardwise._training.checkpoint.manifest import StoredTensor
from shardwise._training.checkpoint.reader import Reader, tiles
from shardwise.core.tensor._pool import pooled
from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of, piece_on
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.parameter import Fleeting, hold_lazily, restorer
from shardwise.dist.guard.lineage import next_leaf
from shardwise.dist.layout.tiling import Array, Box, Piece, Tiling, ways
from shardwise.dist.runtime.world import get_rank


class Source:
    """What was saved under `key`, as this rank's part of `target` takes it. It does not keep `target` alive."""

    def __init__(self, reader: Reader, key: str, stored: StoredTensor, target: Tensor | Array) -> None:
        self._reader, self._key, self._stored = reader, key, stored
        self._tiling = target._tiling if isinstance(target, Tensor) else Tiling.of(None, target.shape)
        self._dtype = target._spec.stored_dtype if isinstance(target, Tensor) else target.dtype
        self._box = self._tiling.box_of(get_rank())
        self._refits = stored.shape != target.shape  # it has the rows of another number of ranks

    def check(self) -> None:
        """Raise now whatever reading it would raise, short of a failing disk."""
        if self._box is None:
            return
        self._reader.open_files(self._stored, Box.whole(self._stored.shape) if self._refits else self._box)
        if self._dtype == self._stored.dtype or self._dtype.itemsize > self._stored.dtype.itemsize:
            return
        for tile in tiles(self._box):
            values = self._block(tile, self._stored.dtype)
            with np.errstate(all="ignore"):
                if (np.isinf(values.astype(self._dtype)) & np.isfinite(values)).any():
                    raise ValueError(
                        f"{self._key!r} has values too large for {self._dtype}; load it into a wider dtype"
                    )

    def require_same(self, other: "Source") -> None:
        """For two keys of a tied weight."""
        if self._box is None or other._stored is self._stored:
            return
        for tile in tiles(self._box):
            if self._block(tile, self._dtype).tobytes() != other._block(tile, self._dtype).tobytes():
                raise ValueError(
                    f"{other._key!r} and {self._key!r} are one tensor here, but were saved unlike; leave one out"
                )

    def attach(self, target: Tensor) -> Callable[[], None]:
        """Make `target` take the saved values when it is first read. Returns how to undo that."""
        undo, lineage = restorer(target), next_leaf(target.process_mesh)
        if self._tiling.layout.partial:  # an initializer cannot give each rank a term
            target._hold(piece_on(self._piece(self._tiling, target.dtype)._replace(lineage=lineage), target.device))
        else:
            # Each allocator keeps what is freed for itself, so the new values must come from that of the old ones.
            old = piece_of(target, rounded=False).array if target._initializer is None else None
            was_pooled = isinstance(old, np.ndarray) and get_handler_name(old) == "shardwise_pool"
            target._lineage = lineage
            hold_lazily(target, self._tiling, target.dtype, target.device, Fleeting(self._values, was_pooled))
        return undo

    def fill(self, target: Array) -> None:
        self._read_into(np.asarray(target), Box.whole(target.shape))

    def _values(self, is_pooled: bool, like: Tensor) -> Tensor:
        with pooled() if is_pooled else nullcontext():
            return from_piece(self._piece(like._tiling, like.dtype))

    def _piece(self, tiling: Tiling, dtype: DType) -> Piece:
        box = tiling.box_of(get_rank())
        return Piece(None if box is None else self._block(box, self._dtype), tiling, dtype)

    def _block(self, box: Box, dtype: DType) -> Array:
        block = np.empty(box.shape, dtype)
        self._read_into(block, box)
        return block

    @np.errstate(all="ignore")
    def _read_into(self, block: Array, box: Box) -> None:
        stored, layout = self._stored, self._tiling.layout
        if not self._refits:
            term = self._tiling.term_of(get_rank()) if layout.partial else 0
            self._reader.read_into(block, stored, box, term, ways(layout, layout.partial))
            return
        for tile in tiles(box):
            mean = np.zeros(tile.shape)
            for index in range(stored.shape[0]):
                row = Box((index, *tile.start[1:]), (1, *tile.shape[1:]), stored.shape)
                mean += self._reader.block(stored, row) / stored.shape[0]
            block[tile.within(box)] = mean
