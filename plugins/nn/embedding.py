"""Looking rows up in a table. With the table split by row, each rank supplies its own rows of a pending sum."""

from typing import Any

import numpy as np

from shardwise.core import FLOATS, INTEGERS, Factors, Meta, op
from shardwise.kernels.cpu import gather
from shardwise.kernels.jit import Array

_IDS = np.array([[4, 0, 4], [6, 2, 0]])


@op(spmd=Factors("..., v c -> ... c", summed="v", linear="weight"), constant="ids", samples=[(_IDS, (7, 4))])
def embedding(ids: Meta, weight: Meta) -> Meta:
    """Row `id` of `weight` for each of `ids`."""
    if ids.dtype.kind not in "iu":
        raise TypeError("ids must be integers; convert with astype()")
    if weight.ndim != 2:
        raise ValueError("weight must be [count, width]")
    return Meta(ids.shape + weight.shape[1:], weight.dtype)


@embedding.kernel("cpu", dtypes=INTEGERS)
def _(ids: Array, weight: Array, out: Array, boxes: Any) -> None:
    gather.take_rows(weight, ids, boxes.weight.start[0], boxes.weight.global_shape[0], out)


@op(
    spmd=Factors("... c, ..., v c -> v c", summed="...", linear="upstream"),
    constant="ids like",
    samples=[((2, 3, 4), _IDS, (7, 4))],
)
def _embedding_grad(upstream: Meta, ids: Meta, like: Meta) -> Meta:
    """`like` lends its layout, so that a rank builds only its own rows."""
    return like


@_embedding_grad.kernel("cpu", dtypes=FLOATS)
def _(upstream: Array, ids: Array, like: Array, out: Array, boxes: Any) -> None:
    gather.add_rows(upstream, ids, boxes.out.start[0], boxes.out.global_shape[0], out)


embedding.grad(lambda grad, ids, weight: _embedding_grad(grad, ids, weight))
_embedding_grad.grad(lambda grad, ids: embedding(ids, grad))

OPS = [embedding, _embedding_grad]
