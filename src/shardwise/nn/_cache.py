"""The keys and values that an attention layer keeps while it generates."""

from numbers import Integral

import numpy as np

from shardwise.core.autograd.grad_mode import is_grad_enabled
from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor, as_tensor, host_integer, placeholder
from shardwise.dist.layout.tiling import Tiling

_LEAST_ROOM = 64


class KVCache:
    """One layer's keys and values for the tokens so far. Use it under `sw.no_grad()`.

    They are written in place into buffers that have room for `capacity` tokens, and that double when they are full. So
    a new token copies no old ones, and its ops have the same shapes as those of the last. The buffers are split as the
    first keys and values are, by batch or by head.

    Attributes:
        length: The number of tokens so far. Before an update, it is the `query_offset` of the new ones.
        segment_ids: The `key_segment_ids` for the buffers, or None if `update` is given none.
    """

    def __init__(self, capacity: int = 0) -> None:
        if not isinstance(capacity, Integral) or capacity < 0:
            raise ValueError(f"KVCache: capacity must be a number of tokens, got {capacity!r}")
        self.length: int = 0
        self._capacity: int = int(capacity)
        self._keys: Tensor | None = None
        self._values: Tensor | None = None
        self.segment_ids: Tensor | None = None

    def update(self, k: Tensor, v: Tensor, segment_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Append `k` and `v` [..., seq, d], and return the whole buffers, which hold zeros from `length` on.

        Hide those zeros from attention with `is_causal=True` and `query_offset`. Give `segment_ids` [batch, seq] for
        the new tokens in every update, or in none.
        """
        with naming("KVCache.update", k=k, v=v, segment_ids=segment_ids):
            ids = None if segment_ids is None else as_tensor(segment_ids, device=k.device)
            self._check(k, v, ids)
            start, stop = host_integer(self.length), self.length + k.shape[-2]
            capacity = self._capacity
            if stop > capacity:
                capacity = max(2 * capacity, 1 << (stop - 1).bit_length(), _LEAST_ROOM)
            keys, values = _written(self._keys, k, start, capacity, -2), _written(self._values, v, start, capacity, -2)
            if ids is not None:
                ids = ids if ids.dtype == np.int64 else ids.astype(np.int64)
                self.segment_ids = _written(self.segment_ids, ids, start, capacity, -1)
        self._keys, self._values, self.length, self._capacity = keys, values, stop, capacity
        return keys, values

    def _check(self, k: Tensor, v: Tensor, ids: Tensor | None) -> None:
        if (
            min(k.ndim, v.ndim) < 2
            or k.shape[-2] != v.shape[-2]
            or (ids is not None and ids.shape[-1:] != k.shape[-2:-1])
        ):
            raise ValueError("k and v must be [..., seq, d], and segment_ids [batch, seq], for the same tokens")
        if ids is not None and ids.dtype.kind not in "iu":
            raise TypeError("segment_ids must be integers, which are negative for padding")
        if self._keys is not None and (ids is None) != (self.segment_ids is None):
            raise ValueError("give segment_ids in every update of a cache, or in none")
        if (k.requires_grad or v.requires_grad) and is_grad_enabled():
            raise ValueError("no gradient flows through a cache; generate under sw.no_grad()")


def _written(buffer: Tensor | None, new: Tensor, start: Tensor, capacity: int, axis: int) -> Tensor:
    """`buffer`, or one with room for `capacity` tokens along `axis`, with `new` at `start`."""
    if buffer is None or buffer.shape[axis] != capacity:
        old, like = buffer, new if buffer is None else buffer
        layout, shape = like._tiling.layout, list(like.shape)
        shape[axis] = capacity
        # Attention needs the sequence and the features whole.
        splits = (*layout.splits[:axis], *[()] * -axis)
        tiling = Tiling.of(layout.mesh, tuple(shape), splits, per_rank=layout.per_rank)
        buffer = ops.full_like(placeholder(tiling, like.dtype, like._lineage, like.device), 0)
        if old is not None:
            ops._write_(buffer, old, host_integer(0), axis)
    ops._write_(buffer, new, start, axis)
    return buffer
