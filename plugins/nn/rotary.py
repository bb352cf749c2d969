"""Rotary position embeddings: a table of cosines and sines, by which pairs of features are turned."""

import numpy as np

from shardwise.core import FLOATS, Factors, Meta, Tensor, as_tensor, composite, is_float, op, ops
from shardwise.kernels.ops import rotary
from shardwise.plugins.axes import broadcasts_to

_POSITIONS = np.array([[4, 0, 4], [6, 2, 0]])


@composite(constant="positions", samples=[((2, 5, 4),), {"x": (2, 3, 6), "positions": _POSITIONS, "interleaved": True}])
def rotary_embedding(
    x: Tensor, positions: Tensor | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turn pair i of the features of `x` [..., seq, d] by the angle `position * base ** (-2 * i / d)`.

    Pair i is the features i and i + d / 2, or if `interleaved`, 2i and 2i + 1. `positions` is [seq] or
    such as [batch, 1, seq], and by default counts from 0.
    """
    if x.ndim < 2 or x.shape[-1] % 2 or not is_float(x.dtype) or not base > 0:
        raise ValueError("x must be floats [..., seq, d] with an even d, and base must be positive")
    positions = as_tensor(np.arange(x.shape[-2]), device=x.device) if positions is None else positions
    if not broadcasts_to(positions.shape, x.shape[:-1]) or 1 < positions.ndim < x.ndim - 1:
        raise ValueError("positions must be [seq], or have all but the last dimension of x, as in [batch, 1, seq]")
    frequencies = base ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    return _rotate(x, _rotation_table(positions, frequencies), interleaved)


@composite(constant="positions frequencies", samples=[(_POSITIONS, (4,), 1.2)])
def _rotation_table(positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
    """For each position, the cosines of its angles and then their sines, times `gain`."""
    # The frequencies are float64, since at position 100000 float32 would be off by a hundredth of a radian.
    angles = positions.detach()[..., None] * frequencies.detach()
    table = ops.concat([angles.cos(), angles.sin()], -1)
    return table if gain == 1 else table * float(gain)


@op(
    spmd=Factors("... c, ... c -> ... c", whole="c"),
    constant="table",
    samples=[((2, 3, 5, 4), (2, 1, 5, 4), False), ((3, 6), (3, 6), True, True), ((2, 2, 1, 3, 2), (2, 1, 3, 2), True)],
)
def _rotate(x: Meta, table: Meta, interleaved: bool, backwards: bool = False) -> Meta:
    if not x.ndim or x.shape[-1] % 2 or table.shape[-1:] != x.shape[-1:] or not broadcasts_to(table.shape, x.shape):
        raise ValueError("x must be [batch, heads, seq, dim], with the table's dim and a position for each token")
    if table.dtype not in FLOATS:
        raise TypeError("the table must be as the rotary embedding gave it")
    return x


_rotate.kernel("cpu cuda", dtypes=FLOATS)(rotary.rotate)
_rotate.grad(lambda grad, table, interleaved, backwards: _rotate(grad, table, interleaved, not backwards))

OPS = [rotary_embedding, _rotation_table, _rotate]
