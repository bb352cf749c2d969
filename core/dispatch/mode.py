"""How a feature attaches to the dispatcher, much as with PyTorch's `TorchDispatchMode`."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardwise.core.dispatch.op_plan import OpPlan
from shardwise.core.opdef.kernel import Kernel
from shardwise.core.tensor.dtypes import DType

if TYPE_CHECKING:
    from shardwise.core.dispatch.planning import Call

Gradients = dict[int, Any]  # by the position of the op's parameter


class Mode:
    """Override the hooks that you need, and enter it with `mode_stack.using(mode)`.

    `plan` and `kernel` run only on a miss, so a mode that overrides either has a plan cache of its own. What it plans
    is never used outside it, and dies with it. Enter the same instance again to keep its plans.
    """

    is_permanent = False  # whether the instance is kept for the life of the process

    def call(self, op: Any, values: list[Any]) -> Any:
        """Make a call of an op. The calls that the op makes in turn do not come here."""
        return op.schema.call(op, values)

    def plan(self, op: Any, arguments: list[Any], plan: OpPlan) -> OpPlan:
        """The plan to cache in place of `plan`. It will serve all calls with the key of these `arguments`."""
        return plan

    def kernel(self, op: Any, call: "Call", kernel: Kernel, dtypes: list[DType]) -> Kernel:
        """The kernel to plan with. `dtypes` are those of its buffers: the operands' and then the outputs'."""
        return kernel

    def gradient(self, node: Any, compute: Callable[[], Gradients]) -> Gradients:
        """Run one gradient function of a node of the tape."""
        return compute()

    @cached_property
    def _plan_caches(self) -> dict[Any, dict[Any, OpPlan]]:
        return {}
