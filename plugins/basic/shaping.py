"""Ops that rearrange dimensions. All are views, and none moves data between ranks unless a split cannot survive."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.core import Factors, Meta, Scaled, Tensor, composite, op
from shardwise.kernels import Array
from shardwise.plugins.axes import Axis, broadcasts_to, factor_names, one_axis, some_axes, term
from shardwise.plugins.basic.pointwise import broadcast

Lengths = int | Sequence[int]


def _as_shape(shape: Lengths) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def _new_shape(x: Meta, shape: Lengths) -> tuple[int, ...]:
    lengths = _as_shape(shape)
    known = math.prod(length for length in lengths if length != -1)
    if lengths.count(-1) == 1 and known:
        lengths = tuple(x.size // known if length == -1 else length for length in lengths)
    if math.prod(lengths) != x.size or min(lengths, default=0) < 0:
        raise ValueError(f"the new shape must hold the same {x.size} elements, with at most one length of -1")
    return lengths


def _reshape_rule(x: Meta, shape: Lengths) -> Factors:
    """Where an old and a new dimension start at the same stride, they share their greatest common outer factor.

    [16, 64, 128] to [1024, 128] is "a _ b -> 64a b": shard offsets of 6 and 12 become 384 and 768.
    """
    shapes = (x.shape, _new_shape(x, shape))
    old, new = ({math.prod(s[:dim]): dim for dim, length in enumerate(s) if length > 1} for s in shapes)
    terms: list[list[Any]] = [["_"] * len(s) for s in shapes]
    for before in sorted(old.keys() & new.keys()) if x.size else ():
        dims = (old[before], new[before])
        common = math.gcd(shapes[0][dims[0]], shapes[1][dims[1]])
        for names, lengths, dim in zip(terms, shapes, dims, strict=True) if common > 1 else ():
            names[dim] = Scaled(f"d{dims[0]}", lengths[dim] // common)
    # Leading dimensions that stay as they are keep their splits even at length 0 or 1, as with a batch of one.
    for dim, (old_length, new_length) in enumerate(zip(*shapes, strict=False)):
        if old_length != new_length or not math.prod(x.shape[:dim]):
            break
        terms[0][dim] = terms[1][dim] = f"d{dim}"
    return Factors(([terms[0]], [terms[1]]), linear="x")


@op(
    spmd=_reshape_rule,
    samples=[((5, 2, 3), (10, 3)), ((10, 3), (5, -1, 3)), ((3, 4), (2, 6)), ((4, 6), (6, 1, 4)), ((1, 5, 1), 5)],
)
def reshape(x: Meta, shape: Lengths) -> Meta:
    """The same elements in row-major order under a new shape. One length may be -1."""
    return Meta(_new_shape(x, shape), x.dtype)


reshape.view(lambda x, shape, boxes: x.reshape(boxes.out.shape))


@reshape.grad
def _(grad: Tensor, x: Meta) -> Tensor:
    return reshape(grad, x.shape)


def _order(ndim: int, axes: Sequence[int] | None) -> tuple[int, ...]:
    order = tuple(reversed(range(ndim))) if axes is None else some_axes(axes, ndim)
    if len(order) != ndim:
        raise ValueError(f"axes must list each of the {ndim} dimensions once; to exchange two, use swapaxes")
    return order


@op(
    spmd=lambda x, axes: Factors(([term(x.ndim)], [factor_names(_order(x.ndim, axes))]), linear="x"),
    samples=[((5, 3),), ((3, 4, 5), (1, -1, 0))],
)
def transpose(x: Meta, axes: Sequence[int] | None = None) -> Meta:
    """The dimensions in the order `axes`, by default reversed."""
    return Meta(tuple(x.shape[axis] for axis in _order(x.ndim, axes)), x.dtype)


transpose.view(lambda x, axes: x.transpose(axes))


@transpose.grad
def _(grad: Tensor, axes: Sequence[int] | None) -> Tensor:
    order = _order(grad.ndim, axes)
    return transpose(grad, sorted(range(grad.ndim), key=order.__getitem__))


@op(spmd=Factors("... -> ...", linear="x"), samples=[((5, 1), (2, 5, 3)), ((), (4,))])
def broadcast_to(x: Meta, shape: Lengths) -> Meta:
    """`x` repeated along new leading dimensions and along those of length 1. It takes no memory."""
    lengths = _as_shape(shape)
    if not broadcasts_to(x.shape, lengths):
        raise ValueError("from the right, each length of x must be 1 or the new one")
    return Meta(lengths, x.dtype)


@broadcast_to.view
def _(x: Array, shape: Lengths, boxes: Any) -> Array:
    if not isinstance(x, np.ndarray):
        return np.broadcast_to(x, boxes.out.shape)
    # Not np.broadcast_to: its result is read-only, for which numba would compile each kernel again.
    x, lengths = np.asarray(x, order="C"), boxes.out.shape
    strides = [0 if length == 1 else stride for length, stride in zip(x.shape, x.strides, strict=True)]
    return np.ndarray(lengths, x.dtype, x, strides=(0,) * (len(lengths) - x.ndim) + tuple(strides))


broadcast_to.grad(lambda grad: grad)


@composite(samples=[((3, 4, 5), 0, -1)])
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """`x` with two dimensions exchanged."""
    order = list(range(x.ndim))
    first, second = one_axis(axis1, x.ndim), one_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


@composite(samples=[((3, 4, 5), 0, -1), ((3, 4, 5), (0, 1), (2, 0))])
def moveaxis(x: Tensor, source: Lengths, destination: Lengths) -> Tensor:
    """`x` with the dimensions `source` at the places `destination`, and the others in their old order."""
    sources, destinations = some_axes(source, x.ndim), some_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError("source and destination must name as many dimensions")
    order = [dim for dim in range(x.ndim) if dim not in sources]
    for place, dim in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, dim)
    return transpose(x, order)


@composite(samples=[([(5, 1), (3,), ()],)])
def broadcast_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors, each broadcast to their common shape."""
    shape = broadcast(*tensors)
    return [broadcast_to(x, shape) for x in tensors]


@composite(samples=[((5, 3), 1), ((5, 3), (-1, 0))])
def expand_dims(x: Tensor, axis: Lengths) -> Tensor:
    """`x` with new dimensions of length 1 at `axis`."""
    ndim, lengths = x.ndim + len(_as_shape(axis)), iter(x.shape)
    return reshape(x, [1 if dim in some_axes(axis, ndim) else next(lengths) for dim in range(ndim)])


@composite(samples=[((5, 1, 3, 1),), ((1, 5, 1), 0)])
def squeeze(x: Tensor, axis: Axis = None) -> Tensor:
    """`x` without the dimensions `axis`, by default without all of length 1."""
    axes = some_axes(axis, x.ndim)
    if axis is not None and any(x.shape[dim] != 1 for dim in axes):
        raise ValueError("only a dimension of length 1 can be removed")
    return reshape(x, [length for dim, length in enumerate(x.shape) if length != 1 or dim not in axes])


OPS = [reshape, transpose, broadcast_to, broadcast_tensors, swapaxes, moveaxis, expand_dims, squeeze]
