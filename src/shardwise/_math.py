"""NumPy's functions, on tensors. Each takes numbers and arrays too, and is the registered op of the same name."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from shardwise.core._tensor import Tensor, as_tensor
from shardwise.core.dtypes import get_default_dtype
from shardwise.core.registry import ops

Operand = Tensor | ArrayLike
Axis = int | Sequence[int] | None


def add(x: Operand, y: Operand) -> Tensor:
    """`x + y`."""
    return ops.add(x, y)


def subtract(x: Operand, y: Operand) -> Tensor:
    """`x - y`."""
    return ops.subtract(x, y)


def multiply(x: Operand, y: Operand) -> Tensor:
    """`x * y`."""
    return ops.multiply(x, y)


def divide(x: Operand, y: Operand) -> Tensor:
    """`x / y`."""
    return ops.divide(x, y)


def power(x: Operand, y: Operand) -> Tensor:
    """`x ** y`."""
    return ops.power(x, y)


def maximum(x: Operand, y: Operand) -> Tensor:
    """The larger of each pair; NaN wins."""
    return ops.maximum(x, y)


def minimum(x: Operand, y: Operand) -> Tensor:
    """The smaller of each pair; NaN wins."""
    return ops.minimum(x, y)


def negative(x: Operand) -> Tensor:
    """`-x`."""
    return ops.negative(x)


def abs(x: Operand) -> Tensor:
    """The absolute value."""
    return ops.abs(x)


def sign(x: Operand) -> Tensor:
    """-1, 0 or 1."""
    return ops.sign(x)


def square(x: Operand) -> Tensor:
    """`x * x`."""
    return ops.square(x)


def sqrt(x: Operand) -> Tensor:
    """The square root."""
    return ops.sqrt(x)


def exp(x: Operand) -> Tensor:
    """The exponential."""
    return ops.exp(x)


def log(x: Operand) -> Tensor:
    """The natural logarithm."""
    return ops.log(x)


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return ops.tanh(x)


def sigmoid(x: Operand) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.sigmoid(x)


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere."""
    if {type(x), type(y)} <= {int, float} and float in (type(x), type(y)):
        x = as_tensor(x, get_default_dtype())  # with no tensor to follow, NumPy's rule would give float64
    return ops.where(condition, x, y)


def sum(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, by default over all. Integers and booleans are added in 64 bits."""
    return ops.sum(x, axis, keepdims)


def mean(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, by default over all."""
    return ops.mean(x, axis, keepdims)


def max(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`. Ties share the gradient."""
    return ops.max(x, axis, keepdims)


def min(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`. Ties share the gradient."""
    return ops.min(x, axis, keepdims)


def any(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is non-zero."""
    return ops.any(x, axis, keepdims)


def all(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis` is non-zero."""
    return ops.all(x, axis, keepdims)


def var(x: Operand, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The sum of squared deviations from the mean, over the count less `ddof`."""
    return ops.var(x, axis, keepdims, ddof=ddof)


def std(x: Operand, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The square root of `var`."""
    return ops.std(x, axis, keepdims, ddof=ddof)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element along `axis`, by default of the flattened tensor."""
    return ops.argmax(x, axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element along `axis`, by default of the flattened tensor."""
    return ops.argmin(x, axis, keepdims)


def topk(x: Operand, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The named tuple (values, indices) of the `k` largest along `axis`, descending. Ties go to the lower index."""
    return ops.topk(x, k, axis)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """The entries of each line along `axis` that the same line of `indices` names."""
    return ops.take_along_axis(x, indices, axis)


def matmul(x: Operand, y: Operand) -> Tensor:
    """`x @ y`."""
    return ops.matmul(x, y)


def reshape(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """The same elements in row-major order under a new shape. One length may be -1."""
    return ops.reshape(x, shape)


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """The dimensions in the order `axes`, by default reversed."""
    return ops.transpose(x, axes)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """`x` with two dimensions exchanged."""
    return ops.swapaxes(x, axis1, axis2)


def expand_dims(x: Operand, axis: int) -> Tensor:
    """`x` with a new dimension of length 1 at `axis`."""
    return ops.expand_dims(x, axis)


def squeeze(x: Operand, axis: Axis = None) -> Tensor:
    """`x` without the dimensions `axis`, by default without all of length 1."""
    return ops.squeeze(x, axis)


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated along new leading dimensions and along those of length 1."""
    return ops.broadcast_to(x, shape)


def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """The tensors end to end along an existing axis."""
    return ops.concat(tensors, axis)


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """The tensors side by side along a new axis."""
    return ops.stack(tensors, axis)


def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """That many equal parts, or the parts between those indices."""
    return ops.split(x, indices_or_sections, axis)
