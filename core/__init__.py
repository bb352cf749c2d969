"""The engine: tensors, op declarations, the SPMD solver, dispatch and autograd.

What is exported here is all that a plugin uses, built in or not.
"""

from shardwise.core._tensor import (
    Tensor,
    as_tensor,
    from_piece,
    piece_of,
    piece_on,
    placeholder,
    remade_for_backward,
    tiling_of,
)
from shardwise.core.composition import collective, composite
from shardwise.core.dtypes import (
    ALL_DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    arithmetic_dtype,
    as_dtype,
    is_float,
    result_type,
)
from shardwise.core.factors import Factors, Scaled, Window
from shardwise.core.grad_mode import is_grad_enabled
from shardwise.core.halves import widening
from shardwise.core.hookspecs import hookimpl
from shardwise.core.meta import Meta
from shardwise.core.primitive import Op, op
from shardwise.core.registry import ops
from shardwise.core.sparse import SelectedRows
from shardwise.dist.layout import common_mesh

__all__ = [
    "ALL_DTYPES",
    "FLOATS",
    "HALVES",
    "INTEGERS",
    "Factors",
    "Meta",
    "Op",
    "Scaled",
    "SelectedRows",
    "Tensor",
    "Window",
    "arithmetic_dtype",
    "as_dtype",
    "as_tensor",
    "collective",
    "common_mesh",
    "composite",
    "from_piece",
    "hookimpl",
    "is_float",
    "is_grad_enabled",
    "op",
    "ops",
    "piece_of",
    "piece_on",
    "placeholder",
    "remade_for_backward",
    "result_type",
    "tiling_of",
    "widening",
]
