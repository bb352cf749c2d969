"""Functions that find positions, and that read or add at them."""

from numpy.typing import DTypeLike

from shardwise._functions.operands import Operand
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The entries `indices` along `axis`, by default of the flattened tensor."""
    return ops.take(x, indices, axis)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """The entries of each line along `axis` that the same line of `indices` names."""
    return ops.take_along_axis(x, indices, axis)


def index_add(x: Operand, indices: Operand, values: Operand, axis: int = 0) -> Tensor:
    """`x` with `values` added at the entries that `take` would read. Repeated indices add up."""
    return ops.index_add(x, indices, values, axis)


def scatter_add(x: Operand, indices: Operand, values: Operand, axis: int = -1) -> Tensor:
    """`x` with `values` added at the entries that `take_along_axis` would read. Repeated indices add up."""
    return ops.scatter_add(x, indices, values, axis)


def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """The indices of the non-zero elements in row-major order, as a tensor for each dimension."""
    return ops.nonzero(x)


def sort(x: Operand, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """Each line along `axis` in order, with NaN as the largest. None sorts the flattened tensor."""
    return ops.sort(x, axis, descending=descending)


def argsort(x: Operand, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The indices that `sort` reads. Equal entries keep their order."""
    return ops.argsort(x, axis, descending=descending)


def topk(x: Operand, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The named tuple (values, indices) of the `k` largest along `axis`, descending. Ties go to the lower index."""
    return ops.topk(x, k, axis)


def bincount(x: Operand, weights: Operand | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs in `x`, or the sum of the `weights` there, in their float dtype or float64."""
    return ops.bincount(x, weights, minlength)


def one_hot(x: Operand, num_classes: int, dtype: DTypeLike | None = None) -> Tensor:
    """A new last dimension of `num_classes` entries: 1 at `x`, and 0 elsewhere. By default they are floats."""
    return ops.one_hot(x, num_classes, dtype)
