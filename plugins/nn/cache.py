"""Writing into the buffers of `nn.KVCache`. The offset is an operand, so that one plan serves every token."""

import numpy as np

from shardwise.core import ALL_DTYPES, HALVES, Factors, Meta, op
from shardwise.kernels import Array
from shardwise.plugins.axes import resized, term


def _write_rule(buffer: Meta, values: Meta, offset: Meta, axis: int) -> Factors:
    names = term(buffer.ndim, unsplit=axis)
    return Factors(([names, names, ["*"]], []), pinned=[name for name in names if name != "_"])


@op(spmd=_write_rule, updates="buffer", on_host="offset", samples=[((3, 6, 4), (3, 2, 4), np.array(1), -2)])
def _write_(buffer: Meta, values: Meta, offset: Meta, axis: int) -> None:
    """Overwrite the entries of a cache from `offset` along `axis`, which is negative. The buffer stays where it is."""
    if values.ndim != buffer.ndim or resized(values.shape, axis, 0) != resized(buffer.shape, axis, 0):
        raise ValueError("the new entries must match the old ones in all dimensions but the sequence")
    if values.dtype != buffer.dtype:
        raise TypeError("the new entries must have the dtype of the old ones; convert with astype()")


@_write_.kernel("cpu cuda", dtypes=ALL_DTYPES + HALVES, strided=True)
def _(buffer: Array, values: Array, offset: Array, axis: int) -> None:
    start = int(offset)
    buffer[(slice(None),) * (buffer.ndim + axis) + (slice(start, start + values.shape[axis]),)] = values


OPS = [_write_]
