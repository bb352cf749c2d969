"""The plan of an op that is computed by other ops: a composite, or what `when_split` or `when_sparse` declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from shardwise.core.autograd.grad_mode import recording
from shardwise.core.dispatch.op_plan import Kind
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tree import map_leaves


@dataclass(frozen=True)
class Decomposition:
    kind: ClassVar[Kind] = "decomposition"
    function: Callable[..., Any]

    def run(self, op: Any, values: list[Any], operands: list[Any]) -> Any:
        parser, schema = op.parser, op.schema
        parser.check_types(values)
        result = schema.call(self.function, parser.with_operands(values, operands))
        if parser.has_kernels and schema.result_type is not None:
            result = parser.result(list(result))
        # The function may return an operand as it is, through which no gradient must flow under `no_grad`.
        if recording.get() or op.name.endswith("_"):
            return result
        return _detached(result) if type(result) is Tensor else map_leaves(_detached, result)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value
