"""Joining tensors along a dimension, and taking them apart."""

import itertools
from collections.abc import Sequence

import numpy as np

from shardwise.core import Meta, Tensor, composite, op, ops
from shardwise.kernels.jit import Array
from shardwise.plugins.axes import along, one_axis, resized


@op(
    spmd=lambda tensors, axis: along(tensors[0], axis, linear="tensors"),
    samples=[([(2, 3), (5, 3)],), ([(5, 1), (5, 0), (5, 3)], -1)],
)
def concat(tensors: list[Meta], axis: int = 0) -> Meta:
    """The tensors end to end along an existing axis."""
    if len({resized(x.shape, axis, 0) for x in tensors}) != 1:
        raise ValueError(f"the shapes may differ along axis {axis} only")
    length = sum(x.shape[axis] for x in tensors)
    return Meta(resized(tensors[0].shape, axis, length), np.result_type(*(x.dtype for x in tensors)))


concat.kernel("cpu", strided=True)(lambda tensors, axis, out: np.concatenate(tensors, axis, out))


@concat.grad
def _(grad: Tensor, tensors: list[Meta], axis: int) -> list[Tensor]:
    return split(grad, list(itertools.accumulate(x.shape[axis] for x in tensors[:-1])), axis)


def _edges(length: int, indices_or_sections: int | Sequence[int]) -> list[int]:
    if isinstance(indices_or_sections, Sequence):
        edges = [0, *(slice(index).indices(length)[1] for index in indices_or_sections), length]
        if edges != sorted(edges):
            raise ValueError("the indices must ascend")
        return edges
    if not 0 < indices_or_sections <= max(length, 2**16) or length % indices_or_sections:
        raise ValueError(f"a length of {length} has no {indices_or_sections} equal parts; give the indices to cut at")
    return [part * (length // indices_or_sections) for part in range(indices_or_sections + 1)]


@op(spmd=lambda x, indices_or_sections, axis: along(x, axis, linear="x"), samples=[((5, 6), 3, 1), ((5, 3), [1, 1, 4])])
def split(x: Meta, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Meta]:
    """A list of that many equal parts, or of the parts between those indices."""
    edges = _edges(x.shape[one_axis(axis, x.ndim)], indices_or_sections)
    return [Meta(resized(x.shape, axis, stop - start), x.dtype) for start, stop in itertools.pairwise(edges)]


@split.view
def _(x: Array, indices_or_sections: int | Sequence[int], axis: int) -> list[Array]:
    before = (slice(None),) * (axis % x.ndim)
    return [x[*before, start:stop] for start, stop in itertools.pairwise(_edges(x.shape[axis], indices_or_sections))]


split.grad(lambda grad, axis: concat(grad, axis))


@composite(samples=[([(5, 3), (5, 3)], 1)])
def stack(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """The tensors side by side along a new axis."""
    if len({x.shape for x in tensors}) != 1:
        raise ValueError("it needs one or more tensors, all of one shape")
    return concat([ops.expand_dims(x, axis) for x in tensors], axis)


OPS = [concat, split, stack]
