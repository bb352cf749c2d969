"""The modes that are active in this thread. With none, they cost one lookup for each op."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from shardwise.core.dispatch.audit import Audit
from shardwise.core.dispatch.mode import Gradients, Mode
from shardwise.core.dispatch.op_plan import OpPlan
from shardwise.core.opdef.kernel import Kernel
from shardwise.core.tensor.dtypes import DType
from shardwise.dist.guard.settings import FULL
from shardwise.dist.runtime.context import setting


class ModeStack(NamedTuple):
    """The active modes by the hooks that they override, in the order entered. The last one is nearest the caller."""

    interceptors: tuple[Mode, ...] = ()  # `call`
    planners: tuple[Mode, ...] = ()  # `plan` or `kernel`
    gradient_modes: tuple[Mode, ...] = ()  # `gradient`

    def pushed(self, mode: Mode) -> "ModeStack":
        def if_overrides(*hooks: str) -> tuple[Mode, ...]:
            return (mode,) * any(getattr(type(mode), hook) is not getattr(Mode, hook) for hook in hooks)

        return ModeStack(
            self.interceptors + if_overrides("call"),
            self.planners + if_overrides("plan", "kernel"),
            self.gradient_modes + if_overrides("gradient"),
        )

    def call(self, op: Any, values: list[Any]) -> Any:
        with setting(active_modes, ModeStack(self.interceptors[:-1], self.planners, self.gradient_modes)):
            return self.interceptors[-1].call(op, values)

    def plan(self, op: Any, arguments: list[Any], plan: OpPlan) -> OpPlan:
        for mode in self.planners:
            plan = mode.plan(op, arguments, plan)
        return plan

    def kernel(self, op: Any, call: Any, kernel: Kernel, dtypes: list[DType]) -> Kernel:
        for mode in self.planners:
            kernel = mode.kernel(op, call, kernel, dtypes)
        return kernel

    def gradient(self, node: Any, compute: Callable[[], Gradients]) -> Gradients:
        for mode in self.gradient_modes:
            compute = partial(mode.gradient, node, compute)
        return compute()


_AT_START = ModeStack().pushed(Audit()) if FULL else None
active_modes: ContextVar[ModeStack | None] = ContextVar("active modes", default=_AT_START)


def current_modes() -> ModeStack:
    return active_modes.get() or ModeStack()


def using(mode: Mode) -> setting:
    """Within this block, `mode` is active too."""
    return setting(active_modes, current_modes().pushed(mode))


def planning_as(earlier: ModeStack) -> setting:
    """Within this block, ops are planned as they were under `earlier`, so that they compute the same."""
    return setting(active_modes, current_modes()._replace(planners=earlier.planners))
