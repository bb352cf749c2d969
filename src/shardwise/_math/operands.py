"""What the functions' arguments may be."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from shardwise.core._tensor import Tensor, as_tensor
from shardwise.core.dtypes import result_type

Operand = Tensor | ArrayLike
Lengths = int | Sequence[int]
Axis = int | Sequence[int] | None


def beside(value: Operand, other: Operand) -> Operand:
    """A Python float in the dtype that it takes beside `other`. A composite op would make it the default one."""
    if type(value) is float and hasattr(other, "dtype"):
        return as_tensor(value, result_type(other.dtype, value))
    return value
