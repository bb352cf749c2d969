"""Ops whose body is Python: made of other ops, or doing their own communication."""

from collections.abc import Callable, Sequence
from typing import Any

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
    return lambda function: CollectiveOp(function, Schema(function, Tensor), samples, constant, override, backward)


class CompositeOp(Declaration):
    _gathers = True  # whether a ZeRO stage 3 parameter arrives as it was placed, and not as it is stored

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compose(args, kwargs, self._gathers)

    def _run(self, values: list[Any], operands: list[Tensor]) -> Any:
        return self.schema.call(self.function, values)


class CollectiveOp(CompositeOp, Differentiable):
    _gathers = False

    def _run(self, values: list[Any], operands: list[Tensor]) -> Any:
        registry.load()
        return self._run_collective(values, operands)
