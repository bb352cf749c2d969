"""The engine: tensors, op declarations, the SPMD solver, dispatch and autograd.

What is exported here is all that a plugin uses, built in or not.
"""

from shardwise.core._tensor import Tensor, from_piece, piece_of, tiling_of
from shardwise.core.composition import collective, composite
from shardwise.core.dtypes import ALL_DTYPES, FLOATS, INTEGERS, as_dtype
from shardwise.core.factors import Factors, Scaled, Window
from shardwise.core.hookspecs import hookimpl
from shardwise.core.meta import Meta
from shardwise.core.planning import common_mesh
from shardwise.core.primitive import Op, op
from shardwise.core.registry import ops

__all__ = [
    "ALL_DTYPES",
    "FLOATS",
    "INTEGERS",
    "Factors",
    "Meta",
    "Op",
    "Scaled",
    "Tensor",
    "Window",
    "as_dtype",
    "collective",
    "common_mesh",
    "composite",
    "from_piece",
    "hookimpl",
    "op",
    "ops",
    "piece_of",
    "tiling_of",
]
