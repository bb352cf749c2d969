from collections.abc import Iterable
from typing import Any

from shardwise.core._tensor import Tensor
from shardwise.core.schema import Lengths

def regrouped(flat: list[Any], lengths: Lengths) -> list[Any]: ...
def grad(output: Tensor, inputs: Tensor | Iterable[Tensor], create_graph: bool = False) -> tuple[Tensor, ...]: ...
