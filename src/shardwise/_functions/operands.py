"""What the functions' arguments may be."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from shardwise.core.tensor._tensor import Tensor

Operand = Tensor | ArrayLike
Lengths = int | Sequence[int]
Axis = int | Sequence[int] | None
