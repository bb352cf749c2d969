"""Infer-meta for an op that declares none, where only one answer is reasonable."""

import dis
from collections.abc import Callable
from typing import Any

from shardwise.core.opdef.schema import Schema

_INERT = {"RESUME", "NOP", "LOAD_CONST", "POP_TOP", "RETURN_VALUE", "RETURN_CONST"}


def has_body(function: Callable[..., Any]) -> bool:
    """Whether a function is more than a docstring, `pass` or `...`."""
    return not _INERT.issuperset(instruction.opname for instruction in dis.get_instructions(function))


def default_inference(schema: Schema) -> Callable[..., Any] | None:
    """An output named `<x>_grad` is like the operand `x`; the one output of one operand is like that. Else None."""
    models = [name.removesuffix("_grad") for name in schema.outputs]
    if not set(models) <= set(schema.tensors):
        if (len(schema.tensors), len(schema.outputs)) != (1, 1) or schema.lists & {*schema.tensors, *schema.outputs}:
            return None
        models = list(schema.tensors)

    def infer(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(schema.names, args, strict=False)) | kwargs
        metas = tuple(arguments[name] for name in models)
        return metas[0] if len(metas) == 1 else metas

    return infer
