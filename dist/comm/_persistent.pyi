from typing import Any

from shardwise.dist.layout.mesh import Group
from shardwise.dist.layout.tiling import Array, Piece, Shape

_Blocks = list[tuple[int, tuple[Any, ...]]]

class Persistent:
    def __call__(self, array: Any, subject: Piece) -> Array: ...

class AllReduce(Persistent):
    def __init__(self, group: Group, shape: Shape) -> None: ...

class AllGather(Persistent):
    def __init__(self, group: Group, shape: Shape, counts: list[int]) -> None: ...

class ReduceScatter(Persistent):
    def __init__(self, group: Group, shape: Shape, counts: list[int], purpose: str) -> None: ...

class AllToAll(Persistent):
    def __init__(self, group: Group, shape: Shape, sends: _Blocks, receives: _Blocks, purpose: str) -> None: ...
