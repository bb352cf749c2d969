from collections.abc import Iterable

from shardwise.core._tensor import Tensor

def grad(output: Tensor, inputs: Tensor | Iterable[Tensor], create_graph: bool = False) -> tuple[Tensor, ...]: ...
