"""Letting a tool stand between a program and its ops. With none, this costs one lookup for each op."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shardwise.dist.runtime.context import setting

Observer = Callable[[Any, list[Any], Callable[[], Any]], Any]  # (op, a value for each parameter, the call) -> result

observer: ContextVar[Any] = ContextVar("observer", default=None)  # (op, values) -> result
gradient_observer: ContextVar[Any] = ContextVar("gradient observer", default=None)  # (node, parameter's name, term)
stage: ContextVar[int | None] = ContextVar("stage", default=None)  # of a pipeline, whose forward pass is running


def observing(function: Observer) -> setting:
    """Within this block, `function` makes each call of an op, but not those that the op makes in turn."""
    outer = observer.get()

    def observe(op: Any, values: list[Any]) -> Any:
        with setting(observer, outer):
            return function(op, values, lambda: op.schema.call(op, values))

    return setting(observer, observe)
