"""Optimizer updates, in place. What changes between steps is an operand, so that it never needs a new plan."""

from typing import Any

from shardwise.core import hookimpl
from shardwise.plugins.optim import adam, descent, scaling


@hookimpl
def register_ops() -> list[Any]:
    return [*descent.OPS, *adam.OPS, *scaling.OPS]
