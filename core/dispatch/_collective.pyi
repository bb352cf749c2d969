from collections.abc import Callable
from typing import Any, Literal

from shardwise.core.opdef.schema import Schema

class CollectivePlan:
    kind: Literal["collective"]
    def __init__(self, function: Callable[..., Any], schema: Schema) -> None: ...
    def run(self, op: Any, values: list[Any], operands: list[Any]) -> Any: ...
