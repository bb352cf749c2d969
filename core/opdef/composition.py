"""Ops whose body is Python: made of other ops, or doing their own communication."""

from collections.abc import Callable, Sequence
from typing import Any

from shardwise.core.dispatch._collective import CollectivePlan
from shardwise.core.dispatch.decomposition import Decomposition
from shardwise.core.dispatch.op_plan import OpPlan
from shardwise.core.opdef.declaration import Declaration, Differentiable
from shardwise.core.opdef.registry import registry
from shardwise.core.opdef.samples import Sample
from shardwise.core.opdef.schema import Names, Schema
from shardwise.core.tensor._tensor import Tensor


def composite(
    *, samples: Sequence[Sample] = (), constant: Names = (), override: bool = False
) -> Callable[[Callable[..., Any]], "CompositeOp"]:
    """Declare an op as a function of `Tensor`s. It inherits its sharding and gradient from the ops that it calls.

    `constant` names the operands that those ops give no gradient, so that the checker expects none.
    """
    return lambda function: CompositeOp(function, Schema(function, Tensor), samples, constant, override)


def collective(
    *,
    samples: Sequence[Sample] = (),
    constant: Names = (),
    backward: str | Declaration | None = None,
    override: bool = False,
) -> Callable[[Callable[..., Any]], "CollectiveOp"]:
    """Declare an op whose exchange no rule can describe. It takes `Tensor`s on every rank, and returns `Piece`s."""
    # It gets a ZeRO stage 3 parameter as that is stored, since it reshards its operands by itself.
    return lambda function: CollectiveOp(
        function, Schema(function, Tensor), samples, constant, override, backward, runs_read_hooks=False
    )


class CompositeOp(Declaration):
    def _plan(self, arguments: list[Any]) -> OpPlan:
        return Decomposition(self.function)


class CollectiveOp(Differentiable):
    def _plan(self, arguments: list[Any]) -> OpPlan:
        registry.load()  # its gradient may still be to come from another plugin
        return CollectivePlan(self.function, self.schema)
