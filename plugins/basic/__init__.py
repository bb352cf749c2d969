"""NumPy's math, shapes and indexing, and the ops that place tensors."""

from typing import Any

from shardwise.core import hookimpl
from shardwise.dist import after_each_wait
from shardwise.kernels import cuda
from shardwise.plugins.basic import (
    arithmetic,
    arranging,
    counting,
    einsum,
    functions,
    gathering,
    indexing,
    joining,
    logic,
    masking,
    norms,
    placing,
    products,
    reductions,
    scanning,
    selection,
    shaping,
    slicing,
    sparse,
)

after_each_wait(lambda: cuda.indices.raise_if_any_was_bad())


@hookimpl
def register_ops() -> list[Any]:
    modules = (
        *(arithmetic, functions, logic, products, einsum, reductions, norms, scanning, selection, counting),
        *(shaping, joining, arranging, slicing, gathering, masking, indexing, placing),
    )
    return [op for module in modules for op in module.OPS]


@hookimpl
def extend_ops(ops: Any) -> None:
    sparse.extend(ops)
