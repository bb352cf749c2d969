"""The ops of neural networks."""

from typing import Any

from shardwise.core import hookimpl
from shardwise.plugins.nn import activations, attention, embedding, losses, normalization


@hookimpl
def register_ops() -> list[Any]:
    return [op for module in (activations, attention, embedding, losses, normalization) for op in module.OPS]
