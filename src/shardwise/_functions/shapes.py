"""Functions that rearrange, join and split."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from shardwise._functions.operands import Axis, Lengths, Operand
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor import _methods
from shardwise.core.tensor._tensor import Tensor


def reshape(x: Operand, shape: Lengths) -> Tensor:
    """The same elements in row-major order under a new shape. One length may be -1."""
    return ops.reshape(x, shape)


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """The dimensions in the order `axes`, by default reversed."""
    return ops.transpose(x, axes)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """`x` with two dimensions exchanged."""
    return ops.swapaxes(x, axis1, axis2)


def moveaxis(x: Operand, source: Lengths, destination: Lengths) -> Tensor:
    """`x` with the dimensions `source` at the places `destination`, and the others in their old order."""
    return ops.moveaxis(x, source, destination)


def expand_dims(x: Operand, axis: Lengths) -> Tensor:
    """`x` with new dimensions of length 1 at `axis`."""
    return ops.expand_dims(x, axis)


def squeeze(x: Operand, axis: Axis = None) -> Tensor:
    """`x` without the dimensions `axis`, by default without all of length 1."""
    return ops.squeeze(x, axis)


def broadcast_to(x: Operand, shape: Lengths) -> Tensor:
    """`x` repeated along new leading dimensions and along those of length 1."""
    return ops.broadcast_to(x, shape)


def broadcast_tensors(*tensors: Operand | Sequence[Tensor]) -> list[Tensor]:
    """The tensors, each broadcast to their common shape. They may also come as one list."""
    return ops.broadcast_tensors(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors)


def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """The tensors end to end along an existing axis."""
    return ops.concat(tensors, axis)


concatenate = concat


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """The tensors side by side along a new axis."""
    return ops.stack(tensors, axis)


def split(x: Operand, indices_or_sections: Lengths, axis: int = 0) -> list[Tensor]:
    """That many equal parts, or the parts between those indices."""
    return _methods.split(x, indices_or_sections, axis)


def unbind(x: Operand, axis: int = 0) -> list[Tensor]:
    """The entries along `axis`, each without that dimension."""
    return ops.unbind(x, axis)


def flip(x: Operand, axis: Axis = None) -> Tensor:
    """`x` backwards along `axis`, by default along all."""
    return ops.flip(x, axis)


def roll(x: Operand, shift: Lengths, axis: Axis = None) -> Tensor:
    """`x` shifted along `axis`, with what falls off the end put first; by default as if flattened."""
    return ops.roll(x, shift, axis)


def repeat(x: Operand, repeats: Operand, axis: int | None = None) -> Tensor:
    """Each entry along `axis` that many times in a row; by default of the flattened tensor."""
    return ops.repeat(x, np.asarray(repeats).tolist(), axis)


def tile(x: Operand, reps: Lengths) -> Tensor:
    """The whole of `x` that many times along each of the last dimensions."""
    return ops.tile(x, reps)


def pad(
    x: Operand,
    pad_width: int | Sequence[Lengths],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    constant_values: float = 0,
) -> Tensor:
    """`x` with margins. `pad_width` is one width, one (before, after), or such a pair for each dimension."""
    return ops.pad(x, pad_width, mode, constant_values)


def tril(x: Operand, k: int = 0) -> Tensor:
    """Each matrix with zeros above its `k`-th diagonal."""
    return ops.tril(x, k)


def triu(x: Operand, k: int = 0) -> Tensor:
    """Each matrix with zeros below its `k`-th diagonal."""
    return ops.triu(x, k)
