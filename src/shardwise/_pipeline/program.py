"""Tracing a loss function on the whole batch, before the outputs exist, to run it a micro-batch at a time.

The function gets the real targets, and stand-ins for the outputs. What it computes without those, such as the sum of
the labels' class weights, is a constant. Each op on a stand-in is recorded, and its SPMD rule tells what it does to
the samples, as if a mesh axis split them:

    outputs -> ops that work sample by sample -> sums over the samples -> ops linear in those sums -> the loss

A micro-batch's gradient is then that of its own terms of the sums, each times a factor that is known beforehand.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardwise.core._tensor import Tensor, as_tensor
from shardwise.core.composition import CollectiveOp, CompositeOp
from shardwise.core.dtypes import FLOATS, HALVES, DType, arithmetic_dtype, is_float
from shardwise.core.factors import Window, declared_name
from shardwise.core.grad_mode import no_grad, recording
from shardwise.core.kernel import select
from shardwise.core.observing import observing
from shardwise.core.planning import Call
from shardwise.core.primitive import Op
from shardwise.core.solver import Problem
from shardwise.dist.layout import Piece, Shape, Tiling
from shardwise.dist.mesh import ProcessMesh

# Other kernels that ask where their boxes lie may depend on a sample's place in the batch.
_BLIND_TO_PLACE = {"reshape", "broadcast_to", "_slice", "_gather", "take_along_axis"}
_LINEAR = {"add", "subtract", "negative", "sum", "reshape", "broadcast_to", "_slice", "concat"}


class NeedsWholeBatch(RuntimeError):
    """The loss is not of the form above, or cannot be shown to be."""


class StandIn(Tensor):
    """A value of the traced function. It has a shape, a dtype and a device, and reading it ends the trace."""

    program: "Program"
    sample_dim: int | None  # None once the samples have been summed over

    def detach(self) -> Tensor:
        result = self.program.stand_in(self.shape, self.dtype, self.device, self.sample_dim)
        steps = self.program.tail if self.sample_dim is None else self.program.body
        steps.append(Step(None, [self], [self.sample_dim], [result], False))
        return result

    def __pos__(self) -> Tensor:
        return self.astype(self.dtype)


class Step(NamedTuple):
    op: Op | None  # None detaches
    values: list[Any]  # the op's arguments
    sample_dims: list[int | None]  # of its operands, constants too
    results: list[StandIn]
    is_recorded: bool

    @property
    def operands(self) -> list[Any]:
        return self.values if self.op is None else [value for _, value in self.op.schema.operands(self.values)]

    def run(self, operands: list[Any], shapes: list[Shape]) -> list[Tensor]:
        """The results, of those `shapes`, for other operands."""
        if self.op is None:
            return [operands[0].detach()]
        schema, dim = self.op.schema, self.results[0].sample_dim
        values = schema.replace_operands(self.values, operands)
        if dim is None and self.op.name == "sum" and values[0].dtype in HALVES:  # sums stay in float32 to the end
            values[0] = values[0].astype(np.float32)
        elif dim is None and self.op.name == "astype":
            values[1] = arithmetic_dtype(self.results[0].dtype)
        elif self.op.name in ("reshape", "broadcast_to"):
            values[1] = shapes[0]
        elif self.op.name == "_slice" and dim is not None:
            values[1] = [*values[1][:dim], (0, shapes[0][dim], 1), *values[1][dim + 1 :]]
        with contextlib.nullcontext() if self.is_recorded else no_grad():
            return [result for _, result in schema.spread(schema.call(self.op, values))[0]]


class Program:
    """The ops that a function applies to stand-ins: `body` up to the sums over the samples, and `tail` after them."""

    def __init__(self, samples: int, mesh: ProcessMesh | None) -> None:
        self.body: list[Step] = []
        self.tail: list[Step] = []
        self._samples, self._mesh = samples, mesh

    def stand_in(self, shape: Shape, dtype: DType, device: str, sample_dim: int | None) -> StandIn:
        value = StandIn.__new__(StandIn)
        value._hold(Piece(None, Tiling.of(self._mesh, shape), dtype, int(self._mesh is not None), device))
        value._initializer, value.program, value.sample_dim = _refuse, self, sample_dim
        return value

    def trace(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with observing(self._observe):
            return function(*arguments)

    def _observe(self, op: Any, values: list[Any], call: Callable[[], Any]) -> Any:
        if not any(isinstance(value, StandIn) for value in _flattened(values)):
            return call()
        op.schema.check_types(values)
        if isinstance(op, CollectiveOp) or op.schema.updated:
            raise NeedsWholeBatch
        given = [value for _, value in op.schema.operands(values)]
        if isinstance(op, CompositeOp):
            tensors = op.schema.replace_operands(values, [_as_operand(value, given) for value in given])
            return self.trace(op.schema.call, op.function, tensors)
        operands = [value if type(value) in (bool, int, float) else _as_operand(value, given) for value in given]
        return self._record(op, op.schema.replace_operands(values, operands), operands)

    def _record(self, op: Op, values: list[Any], operands: list[Any]) -> Any:
        call = op.describe(values)
        if any(None in meta.shape for _, meta in call.outputs) or (call.lengths and len(call.lengths) > 1):
            raise NeedsWholeBatch
        are_sums = [isinstance(value, StandIn) and value.sample_dim is None for value in operands]
        if not any(are_sums):
            steps, dims = self.body, self._sample_dims(op, call, operands)
        elif _is_linear(call, are_sums) and are_sums == [isinstance(value, StandIn) for value in operands]:
            steps, dims = self.tail, [None] * len(call.shapes)
        else:
            raise NeedsWholeBatch
        outputs = zip(call.outputs, dims[len(operands) :], strict=True)
        results = [self.stand_in(meta.shape, meta.dtype, call.device, dim) for (_, meta), dim in outputs]
        steps.append(Step(op, values, dims[: len(operands)], results, recording.get()))
        if op.schema.result_type is not None:
            return op.schema.result_type(*results)
        return results if call.lengths else results[0]

    def _sample_dims(self, op: Op, call: Call, operands: list[Any]) -> list[int | None]:
        """Where each operand and output has the samples, if the op's rule lets them be split without an exchange."""
        rule = op.rule_for(call)
        if rule is None or (select(op.kernels, op.kernel_key(call)).wants_boxes and op.name not in _BLIND_TO_PLACE):
            raise NeedsWholeBatch
        problem = Problem(rule, op.schema, ProcessMesh([0]), call.operands, call.outputs)
        known = [(slot, x) for slot, x in zip(problem.operands, operands, strict=True) if isinstance(x, StandIn)]
        factors = {getattr(slot.dims[x.sample_dim or 0], "factor", None) for slot, x in known}
        factor = factors.pop()
        if factors or factor is None or problem.lengths[factor] % self._samples:
            raise NeedsWholeBatch
        dims: list[int | None] = []
        for slot in problem.slots:
            dim = next((index for index, entry in enumerate(slot.dims) if entry and entry.factor == factor), None)
            entry = None if dim is None else slot.dims[dim]
            if isinstance(entry, Window) and slot.meta.shape[dim or 0] != problem.lengths[factor]:
                raise NeedsWholeBatch
            dims.append(dim)
        name, is_summed = declared_name(factor), None in dims[len(operands) :]
        adds_up = name in rule.summed and rule.combine == "sum" and not rule.added
        if name in (*rule.whole, *rule.pinned) or (is_summed and not adds_up):
            raise NeedsWholeBatch
        return dims


def _refuse(template: Tensor) -> NoReturn:
    raise NeedsWholeBatch(
        "Pipeline: loss_fn kept a tensor with an entry for each sample, which never existed for the whole batch; "
        "reduce it or read it within loss_fn"
    )


def _is_linear(call: Call, varying: list[bool]) -> bool:
    name = call.schema.name
    if name == "astype":
        return is_float(call.outputs[0][1].dtype)
    return name in _LINEAR or (name == "multiply" and not all(varying)) or (name == "divide" and not varying[1])


def _flattened(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def _as_operand(value: Any, others: list[Any]) -> Tensor:
    """As the dispatcher converts host data: to the others' device, and beside a float64, with all its digits."""
    tensors = [other for other in others if isinstance(other, Tensor)]
    is_wide = not hasattr(value, "dtype") and np.asarray(value).dtype.kind == "f"
    dtype = FLOATS[1] if is_wide and any(other.dtype == FLOATS[1] for other in tensors) else None
    return as_tensor(value, dtype, tensors[0].device)
