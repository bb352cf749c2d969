from collections.abc import Callable
from typing import Any

from shardwise.core.opdef.kernel import Kernel
from shardwise.core.opdef.schema import Schema
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.meta import Spec
from shardwise.dist.layout.tiling import Offsets, Shape, Tiling

MAX_PLANS_PER_OP: int

def plan_misses() -> int: ...
def is_moderate(operand: Tensor | float) -> bool: ...

class LocalPlan:
    def __init__(
        self,
        *,
        offsets: tuple[Offsets, ...] | None,
        moves: tuple[tuple[Tiling, bool] | None, ...] | None,
        output_offsets: tuple[Offsets, ...],
        local_shapes: tuple[Shape, ...] | None,
        boxes: object,
        large: bool,
    ) -> None: ...

class Plan:
    def __init__(
        self,
        *,
        device: str,
        kernel: Kernel,
        operand_specs: tuple[Spec, ...],
        output_specs: tuple[Spec, ...],
        lengths: tuple[int | None, ...] | None,
        reductions: tuple[str | None, ...] | None,
        bind: Callable[[tuple[Offsets, ...] | None], LocalPlan],
        unknown_dims: tuple[tuple[int, ...], ...],
        measure: Callable[..., Any] | None,
    ) -> None: ...

class Dispatcher:
    name: str
    schema: Schema
    plans: dict[Any, Plan | Callable[..., Any]]
    sparse_forms: dict[tuple[str, ...], Callable[..., Any]]
    def __init__(self, schema: Schema) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _compose(self, args: tuple[Any, ...], kwargs: dict[str, Any], gathers: bool) -> Any: ...
    def _run_collective(self, values: list[Any], operands: list[Tensor]) -> Any: ...
