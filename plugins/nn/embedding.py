"""Embeddings: of ids by a table, and of positions by a rotation."""

import numpy as np

from shardwise.core import Tensor, arithmetic_dtype, as_tensor, composite, is_float, ops
from shardwise.plugins.axes import broadcasts_to
from shardwise.plugins.basic.gathering import looked_up, require_integers

_IDS = np.array([[4, 0, 4], [6, 2, 0]])


@composite(samples=[(_IDS, (7, 4)), (_IDS, (7, 4), True)])
def embedding(ids: Tensor, weight: Tensor, sparse: bool = False) -> Tensor:
    """Row `id` of `weight` for each of `ids`. A table that is split by row stays where it is.

    If `sparse`, the table's `.grad` is a `SelectedRows`.
    """
    require_integers(ids, name="ids")
    if weight.ndim != 2:
        raise ValueError("weight must be [count, width]")
    return looked_up(weight, [ids], 0, are_ids=True, sparse=sparse and weight.requires_grad)


@composite(constant="positions", samples=[((2, 5, 4),), {"x": (2, 3, 6), "positions": _IDS, "interleaved": True}])
def rotary_embedding(
    x: Tensor, positions: Tensor | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turn pair i of the features of `x` [..., seq, d] by the angle `position * base ** (-2 * i / d)`.

    Pair i is the features i and i + d / 2, or if `interleaved`, 2i and 2i + 1. `positions` is [seq] or
    such as [batch, 1, seq], and by default counts from 0.
    """
    if x.ndim < 2 or x.shape[-1] % 2 or not is_float(x.dtype) or not base > 0:
        raise ValueError("x must be floats [..., seq, d] with an even d, and base must be positive")
    positions = as_tensor(np.arange(x.shape[-2]), device=x.device) if positions is None else positions.detach()
    if not broadcasts_to(positions.shape, x.shape[:-1]) or 1 < positions.ndim < x.ndim - 1:
        raise ValueError("positions must be [seq], or have all but the last dimension of x, as in [batch, 1, seq]")
    # The angles are float64, since at position 100000 float32 would be off by a hundredth of a radian.
    angles = positions[..., None] * base ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    cos, sin = (part.astype(arithmetic_dtype(x.dtype)) for part in (angles.cos(), angles.sin()))
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.split(2, -1)
    turned = [a * cos - b * sin, a * sin + b * cos]
    return (ops.stack(turned, -1).reshape(x.shape) if interleaved else ops.concat(turned, -1)).astype(x.dtype)


OPS = [embedding, rotary_embedding]
