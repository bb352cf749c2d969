"""The hooks that a plugin may implement. They run to fill a table, and never per op."""

from collections.abc import Iterable
from typing import Any

import pluggy

PROJECT = "shardwise"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
"""The decorator that marks a plugin's function as the implementation of a hook."""


@hookspec
def register_ops() -> Iterable[Any]:
    """Return the ops that this plugin provides."""
    raise NotImplementedError


@hookspec
def extend_ops(ops: Any) -> None:
    """Give any plugin's ops, the attributes of `ops`, more kernels, or a rule, infer-meta or a gradient."""


@hookspec
def register_families() -> Iterable[Any]:
    """Return a list of the `models.Family` that this plugin provides. It runs when a model is opened."""
    raise NotImplementedError
