"""Functions that sum up the entries along axes."""

from typing import Literal

from shardwise._functions.operands import Axis, Operand
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor


def sum(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, by default over all. Integers and booleans are added in 64 bits."""
    return ops.sum(x, axis, keepdims)


def prod(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, by default over all."""
    return ops.prod(x, axis, keepdims)


def mean(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, by default over all."""
    return ops.mean(x, axis, keepdims)


def var(x: Operand, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The sum of squared deviations from the mean, over the count less `ddof`."""
    return ops.var(x, axis, keepdims, ddof=ddof)


def std(x: Operand, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The square root of `var`."""
    return ops.std(x, axis, keepdims, ddof=ddof)


def median(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The middle value along `axis`, or the mean of the two there; by default of all elements."""
    return ops.median(x, axis, keepdims)


def max(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`. Ties share the gradient."""
    return ops.max(x, axis, keepdims)


def min(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`. Ties share the gradient."""
    return ops.min(x, axis, keepdims)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element along `axis`, by default of the flattened tensor."""
    return ops.argmax(x, axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element along `axis`, by default of the flattened tensor."""
    return ops.argmin(x, axis, keepdims)


def any(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is non-zero."""
    return ops.any(x, axis, keepdims)


def all(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis` is non-zero."""
    return ops.all(x, axis, keepdims)


def count_nonzero(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """How many elements over `axis` are non-zero."""
    return ops.count_nonzero(x, axis, keepdims)


def logsumexp(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, without its overflow."""
    return ops.logsumexp(x, axis, keepdims)


def norm(x: Operand, ord: float | Literal["fro"] | None = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """As `numpy.linalg.norm`, without the matrix norms that need singular values. Its gradient at zero is zero."""
    return ops.norm(x, ord, axis, keepdims)


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """The sums up to and including each entry along `axis`, by default of the flattened tensor."""
    return ops.cumsum(x, axis)
