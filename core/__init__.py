"""The engine: tensors, op declarations, the SPMD solver, dispatch and autograd.

What is exported here is all that a plugin uses, built in or not.
"""

from shardwise.core.autograd.grad_mode import is_grad_enabled
from shardwise.core.dispatch.upcast import widening
from shardwise.core.opdef.composition import collective, composite
from shardwise.core.opdef.hookspecs import hookimpl
from shardwise.core.opdef.primitive import Op, op
from shardwise.core.opdef.registry import ops
from shardwise.core.spmd.factors import Factors, Scaled, Window
from shardwise.core.tensor._tensor import (
    Tensor,
    as_tensor,
    from_piece,
    host_integer,
    piece_of,
    piece_on,
    placeholder,
    remade_for_backward,
    tiling_of,
)
from shardwise.core.tensor.dtypes import (
    ALL_DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    arithmetic_dtype,
    as_dtype,
    is_float,
    result_type,
)
from shardwise.core.tensor.meta import Meta
from shardwise.core.tensor.sparse import SelectedRows
from shardwise.dist.layout.tiling import common_mesh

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
    "host_integer",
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
