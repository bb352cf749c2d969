"""Rotary position embeddings, and the scalings that stretch them over a longer context."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor, as_tensor
from shardwise.nn._layers import require_sizes
from shardwise.nn._module import Module

Scaling = Mapping[str, Any]
Frequencies = NDArray[np.float64]


class RotaryEmbedding(Module):
    """Turns pair i of `dim` features by the angle `position * base ** (-2 * i / dim)`. It has no parameters.

    Call it on the positions once, and give the table that it returns to `rotate` in every layer.

    Args:
        dim: The width of a head.
        base: What transformers calls `rope_theta`.
        scaling: A config's `rope_scaling` or `rope_parameters`, as transformers writes it. Its `rope_type` may be
            "default", "linear", "llama3" or "yarn". A `rope_theta` in it takes the place of `base`.
        interleaved: Whether pair i is the features 2i and 2i + 1, and not i and i + dim / 2.
    """

    def __init__(
        self, dim: int, base: float = 10000.0, scaling: Scaling | None = None, interleaved: bool = False
    ) -> None:
        require_sizes(self, dim=dim)
        with naming("RotaryEmbedding", dim=dim, base=base):
            if dim % 2 or not isinstance(scaling, Mapping | None):
                raise ValueError("dim must be even, and scaling a dict or None")
            given = {key: value for key, value in (scaling or {}).items() if value is not None}
            self._frequencies, self._gain = _frequencies_and_gain(dim, {"rope_theta": base} | given)
        self.dim, self.interleaved = dim, bool(interleaved)

    def forward(self, positions: Tensor | ArrayLike) -> Tensor:
        """The table for `positions`, which are [seq] or [batch, seq]."""
        where = as_tensor(positions)
        if where.ndim not in (1, 2):
            raise ValueError(f"RotaryEmbedding: positions must be [seq] or [batch, seq], got the shape {where.shape}")
        return ops._rotation_table(where[:, None] if where.ndim == 2 else where, self._frequencies, self._gain)

    def rotate(self, x: Tensor, table: Tensor) -> Tensor:
        """`x` [batch, heads, seq, dim], with each token turned by its row of `table`."""
        with naming("RotaryEmbedding.rotate", x=x, table=table):
            if table.ndim < 2 or table.ndim not in (2, x.ndim) or table.shape[-2:] != x.shape[-2:]:
                raise ValueError("x must be [batch, heads, seq, dim], and the table be made from as many positions")
            return ops._rotate(x, table if table.device == x.device else table.to(x.device), self.interleaved)


def _frequencies_and_gain(dim: int, scaling: Scaling) -> tuple[Frequencies, float]:
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind not in _SHARES:
        raise ValueError(f"the rope_type {kind!r} is not implemented; these are: {', '.join(_SHARES)}")
    if scaling.get("partial_rotary_factor", 1) != 1:
        raise ValueError("a partial_rotary_factor other than 1 is not implemented; rotate a slice of each head")
    frequencies = _positive(scaling, "rope_theta") ** -np.linspace(0, 1, dim // 2, endpoint=False)
    if kind == "default":
        if scaling.get("factor", 1) != 1 and not scaling.keys() & {"rope_type", "type"}:
            raise ValueError(f"the scaling has a factor, so it needs a rope_type: one of {', '.join(_SHARES)}")
        return frequencies, 1.0
    share = np.clip(_SHARES[kind](frequencies, scaling), 0, 1)
    gain = _yarn_gain(scaling) if kind == "yarn" else 1.0
    return frequencies * (1 - share + share / _positive(scaling, "factor")), gain


def _llama3_share(frequencies: Frequencies, scaling: Scaling) -> Frequencies:
    low, high = _positive(scaling, "low_freq_factor"), _positive(scaling, "high_freq_factor")
    if high <= low:
        raise ValueError("high_freq_factor must be above low_freq_factor")
    turns = _positive(scaling, "original_max_position_embeddings") * frequencies / math.tau
    return (high - turns) / (high - low)


def _yarn_share(frequencies: Frequencies, scaling: Scaling) -> Frequencies:
    pairs, context = len(frequencies), _positive(scaling, "original_max_position_embeddings")
    # The pairs that make these numbers of turns over the original context.
    low, high = (
        pairs * math.log(context / (math.tau * turns), scaling["rope_theta"])
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return (np.arange(pairs, dtype=np.float64) - low) / (high - low or 0.001)


def _yarn_gain(scaling: Scaling) -> float:
    if "attention_factor" in scaling:
        return _positive(scaling, "attention_factor")
    growth = 0.1 * math.log(max(_positive(scaling, "factor"), 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


def _positive(scaling: Scaling, key: str) -> float:
    value = scaling.get(key)
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{'base' if key == 'rope_theta' else key} must be a positive number, got {value!r}")
    return float(value)


# For each pair, how much of the scaling's factor slows it down: from 0, none, to 1, all.
_SHARES: dict[str, Callable[[Frequencies, Scaling], Frequencies | float]] = {
    "default": lambda frequencies, scaling: 0.0,
    "linear": lambda frequencies, scaling: 1.0,
    "llama3": _llama3_share,
    "yarn": _yarn_share,
}
