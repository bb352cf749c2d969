"""Ops whose body is Python: made of other ops, or doing their own communication."""

from collections.abc import Callable, Sequence
from typing import Any

from shardwise.core._pool import pooled
from shardwise.core._tensor import Tensor
from shardwise.core.audit import as_one_op
from shardwise.core.declaration import Declaration, Differentiable
from shardwise.core.errors import INPUT_ERRORS, named
from shardwise.core.grad_mode import no_grad
from shardwise.core.planning import common_device
from shardwise.core.registry import registry
from shardwise.core.samples import Sample
from shardwise.core.schema import Names, Schema
from shardwise.dist.guard.settings import FULL
from shardwise.dist.layout import Piece, common_mesh
from shardwise.dist.world import get_rank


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
        values = self._arguments(args, kwargs)
        try:
            self.schema.check_types(values)
            if self.sparse_forms and (form := self._sparse_form(values)):
                return self.schema.call(form, values)
            if FULL:
                return as_one_op(self.name, self._run, *self._with_tensors(values, self._gathers))
            return self._run(*self._with_tensors(values, self._gathers))
        except INPUT_ERRORS as error:
            raise named(error, self.name, zip(self.schema.names, values, strict=True)) from None

    def _run(self, values: list[Any], operands: list[Tensor]) -> Any:
        return self.schema.call(self.function, values)


class CollectiveOp(CompositeOp, Differentiable):
    _gathers = False

    def _run(self, values: list[Any], operands: list[Tensor]) -> Any:
        registry.load()
        if len(operands) > 1:
            common_mesh([tensor._spec.layout for tensor in operands])
        device = common_device(operands)
        with no_grad(), pooled():
            outputs, lengths = self.schema.spread(super()._run(values, operands))
        return self._finish(values, operands, [_checked(name, piece, device) for name, piece in outputs], lengths)


def _checked(name: str, piece: Any, device: str) -> Piece:
    """Kernels trust each buffer to fit its tiling, so one that does not must never become a tensor."""
    if not isinstance(piece, Piece):
        raise TypeError(f"it returned {type(piece).__name__} for {name}, not a Piece")
    box = piece.tiling.box_of(get_rank())
    found = None if piece.array is None else (piece.array.shape, piece.array.dtype)
    if found != (box and (box.shape, piece.dtype)):
        raise ValueError(f"its piece of {name} holds {found}, where its tiling and dtype give {box}, {piece.dtype}")
    return piece if piece.device or found else piece._replace(device=device)
