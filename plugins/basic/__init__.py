"""NumPy's math, shapes and indexing, and the ops that place tensors."""

from typing import Any

from shardwise.core import hookimpl
from shardwise.plugins.basic import elementwise, indexing, joining, placing, products, reductions, selection, shaping


@hookimpl
def register_ops() -> list[Any]:
    modules = (elementwise, indexing, joining, placing, products, reductions, selection, shaping)
    return [op for module in modules for op in module.OPS]
