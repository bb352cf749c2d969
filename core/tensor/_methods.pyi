from collections.abc import Iterable
from typing import Any

from shardwise.core.tensor._tensor import Tensor

# Its methods take and return tensors, so they are declared with Tensor, its only subclass, in _tensor.pyi.
class Methods: ...

def split(x: Any, indices_or_sections: Any, axis: int) -> list[Tensor]: ...
def add_hints(namespace: dict[str, Any], names: Iterable[str]) -> None: ...
