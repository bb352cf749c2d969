"""The ops of neural networks."""

from typing import Any

from shardwise.core import hookimpl
from shardwise.plugins.nn import (
    activations,
    attention,
    cache,
    classification,
    context_parallel,
    embedding,
    losses,
    normalization,
    projection,
    rotary,
    softmax,
)


@hookimpl
def register_ops() -> list[Any]:
    modules = (
        activations,
        attention,
        cache,
        classification,
        context_parallel,
        embedding,
        losses,
        normalization,
        projection,
        rotary,
        softmax,
    )
    return [op for module in modules for op in module.OPS]
