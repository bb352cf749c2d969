"""Mixture of experts: send each token to the experts that it chose, run them, and mix what comes back."""

from typing import Any

from shardwise.core import hookimpl
from shardwise.plugins.moe import layer, mixing


@hookimpl
def register_ops() -> list[Any]:
    return [*layer.OPS, *mixing.OPS]
