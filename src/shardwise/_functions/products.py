"""Products of matrices and of tensors."""

from shardwise._functions.operands import Operand
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor


def matmul(x: Operand, y: Operand) -> Tensor:
    """`x @ y`."""
    return ops.matmul(x, y)


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """Sums of products in Einstein's notation, such as `einsum("bik,bkj->bij", x, y)`."""
    return ops.einsum(subscripts, operands)


def outer(x: Operand, y: Operand) -> Tensor:
    """Each element of `x` times each element of `y`, as a matrix."""
    return ops.outer(x, y)
