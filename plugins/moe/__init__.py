"""Mixture of experts: send each token to the experts that it chose, run them, and mix what comes back."""

from typing import Any

from shardwise.core import hookimpl
from shardwise.plugins.moe import counting, grouped, layer, mixing, scattering


@hookimpl
def register_ops() -> list[Any]:
    return [*counting.OPS, *scattering.OPS, *grouped.OPS, *layer.OPS, *mixing.OPS]
