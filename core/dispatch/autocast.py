"""Mixed precision as a mode: products get 16-bit operands, and sums and losses float32 ones.

An op is cast as a whole, as its `autocast` declaration says. The ops that it calls in turn are left alone, since which
those are may depend on the layout. Backward is left alone too, and follows the dtypes of forward.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import DTypeLike

from shardwise.core.autograd.grad_mode import in_backward
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import ModeStack, active_modes, current_modes
from shardwise.core.dispatch.op_plan import Kind, OpPlan
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import FLOATS, HALVES, DType, as_dtype
from shardwise.dist.runtime.context import setting

_CASTABLE = (*HALVES, FLOATS[0])


class _Autocast(Mode):
    is_permanent = True

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def plan(self, op: Any, arguments: list[Any], plan: OpPlan) -> OpPlan:
        targets = dict.fromkeys(op.autocast_rounds, self._dtype) | dict.fromkeys(op.autocast_widens, FLOATS[0])
        if plan.kind != "kernel":  # such a plan may serve all dtypes
            return _CastPlan(plan, targets)
        tensors = [(name, x) for name, x in op.schema.operands(arguments) if isinstance(x, Tensor)]
        return _CastPlan(plan, targets) if _casts(targets, tensors) else plan


@dataclass(frozen=True)
class _CastPlan:
    kind: ClassVar[Kind] = "decomposition"
    plain: OpPlan
    targets: dict[str, DType]  # by the name of the parameter

    def run(self, op: Any, values: list[Any], operands: list[Any]) -> Any:
        with without_autocast():
            names = [name for name, _ in op.schema.operands(values)] if self.targets else []
            tensors = [(name, x) for name, x in zip(names, operands, strict=False) if isinstance(x, Tensor)]
            casts = {} if in_backward.get() else _casts(self.targets, tensors)
            if not casts and self.plain.kind != "kernel":
                return self.plain.run(op, values, operands)
            cast = {x: x.astype(dtype) for x, dtype in casts.items()}
            given = [
                cast.get(x, x) if name in self.targets and isinstance(x, Tensor) else x
                for name, x in zip(names, operands, strict=True)
            ]
            return op.schema.call(op, op.parser.with_operands(values, given))


def _casts(targets: dict[str, DType], tensors: list[tuple[str, Tensor]]) -> dict[Tensor, DType]:
    """None are made beside float64, or beside integers, which would then be rounded too."""
    named = {x: targets[name] for name, x in tensors if name in targets}
    if any(x.dtype not in _CASTABLE and dtype in HALVES for x, dtype in named.items()):
        return {}
    return {x: dtype for x, dtype in named.items() if x.dtype != dtype and x.dtype in _CASTABLE}


_MODES = {dtype: _Autocast(dtype) for dtype in HALVES}


def is_autocast(modes: ModeStack) -> bool:
    return any(type(mode) is _Autocast for mode in modes.planners)


def without_autocast() -> setting:
    """Within this block, no op is cast."""
    if (modes := active_modes.get()) is not None:
        modes = modes._replace(planners=tuple([mode for mode in modes.planners if type(mode) is not _Autocast]))
    return setting(active_modes, modes)


@contextmanager
def autocast(dtype: DTypeLike = "bfloat16", *, enabled: bool = True) -> Iterator[None]:
    """Run the matrix products of a block, or of a decorated function, on 16-bit floats, with float32 sums.

    Their results have `dtype` too, so activations take half the memory. Parameters, gradients of parameters, losses,
    sums, softmaxes and a mixture's router stay in float32. Float64 is never cast.

    Args:
        dtype: "bfloat16", or "float16", with which training needs `optim.GradScaler`.
        enabled: With False, the block runs as if outside any `autocast`.
    """
    try:
        mode = _MODES[as_dtype(dtype)]
    except (KeyError, TypeError):
        raise TypeError(f'autocast: dtype must be "bfloat16" or "float16", with no device; got {dtype!r}') from None
    with without_autocast(), setting(active_modes, current_modes().pushed(mode) if enabled else active_modes.get()):
        yield
