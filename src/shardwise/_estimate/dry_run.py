"""Running a script as one rank of a job that does not exist: no kernel runs, and no byte is sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwise._debug.trace import trace
from shardwise._estimate.meta_arrays import NEEDS_VALUES, Memory, MetaArray, current_memory, meta_array
from shardwise.core.autograd._tape import regrouped
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.core.dispatch.planning import Call
from shardwise.core.opdef.kernel import Kernel, select
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.meta import Meta
from shardwise.dist.comm.tracing import Collective
from shardwise.dist.comm.transport import Messages, Transport
from shardwise.dist.devices import is_array
from shardwise.dist.layout.mesh import Group
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import use_transport
from shardwise.optim import _base as optimizers


@dataclass
class DryRun:
    """What one rank does in a training step, and what it holds."""

    span: str = "the whole script, which never steps an optimizer"
    collectives: list[Collective] = field(default_factory=list)
    flops: int = 0
    peak_bytes: int = 0
    resting_bytes: int = 0  # at the end of the step
    parameters: int = 0  # in all, of those that optimizers step


class FakeTransport(Transport):
    """Ranks that do whatever this one does."""

    is_real = False

    def exchange(self, sends: Messages, receives: Messages) -> None:
        if receives:
            raise NotImplementedError(
                "this needs a value that only another rank has, as a Pipeline does; plan each stage as a job of its own"
            )

    def all_to_all(self, sends: Messages, receives: Messages) -> None:
        for _, buffer in receives:
            if not isinstance(buffer, MetaArray) and buffer.dtype.kind in "iu":  # indices, which must stay in range
                buffer.fill(0)

    def all_gather(self, part: Array, whole: Array, counts: Sequence[int], group: Group) -> None:
        if not isinstance(whole, MetaArray):
            whole[...] = np.resize(np.asarray(part), whole.size)

    def reduce_scatter(self, whole: Array, part: Array, counts: Sequence[int], group: Group, how: str) -> None:
        part.fill(0)

    def all_reduce(self, term: Array, total: Array, group: Group, how: str) -> None:
        total[...] = term


class _Enough(BaseException):
    """Ends the script, past its own `except Exception`."""


def dry_run(script: Callable[[], object], ranks: int, rank: int) -> DryRun:
    """The step is from the end of an optimizer's first `step` to the end of its second, when all state exists."""
    steps: list[DryRun] = [DryRun()]
    stepped: list[Any] = []
    memory = Memory()

    def close(step: DryRun) -> None:
        step.collectives, traced.collectives = traced.collectives, []
        step.peak_bytes, step.resting_bytes = memory.peak, memory.held
        step.parameters = sum({id(p): p.size for optimizer in stepped for p in optimizer._parameters}.values())

    def after_step(optimizer: Any) -> None:
        stepped.append(optimizer)
        if optimizer is stepped[0]:
            close(steps[-1])
            if len(steps) == 2:
                raise _Enough
            steps[0].span = "the script up to its only step, during most of which the optimizer has no state yet"
            steps.append(DryRun("the second training step"))

    def count(flops: int) -> None:
        steps[-1].flops += flops

    with (
        use_transport(FakeTransport(rank, ranks)),
        using(MetaKernels(count)),
        setting(current_memory, memory),
        setting(optimizers.after_step, after_step),
        trace() as traced,
    ):
        try:
            script()
        except _Enough:
            return steps[1]
        except SystemExit as parting:
            if parting.code:
                raise
        except Exception as error:
            error.add_note("(under `shardwise plan`, where every value reads as 0)")
            raise
        if not stepped:
            close(steps[0])
    return steps[0]


class MetaKernels(Mode):
    """Replaces each kernel by one that returns meta arrays, and reports the op's cost to `count_flops`."""

    def __init__(self, count_flops: Callable[[int], None]) -> None:
        self._count_flops = count_flops

    def kernel(self, op: Any, call: Call, kernel: Kernel, dtypes: list[DType]) -> Kernel:
        if any(meta._unknown_dims for _, meta in call.outputs):
            raise ValueError(NEEDS_VALUES)
        declared = select(op.kernels, op.kernel_key(call))
        is_view = declared.returns and declared.strided and declared.takes_16_bits

        def run(*arguments: Any) -> Any:
            *values, boxes = arguments
            arrays = [x for value in values for x in _listed(value) if is_array(x)]
            for array in arrays:
                current_memory.get().count_real(array)
            own = [box for output in call.schema.outputs for box in _listed(getattr(boxes, output, []))]
            outputs = [
                meta_array(box.shape, dtype, arrays[0] if is_view and arrays[0].dtype == dtype else None)
                for box, dtype in zip(own, dtypes[len(call.operands) :], strict=True)
            ]
            results = regrouped(outputs, call.lengths)
            if op.flops:
                self._count_flops(op.flops(*_meta_of([*values, *results])))
            return results[0] if len(results) == 1 else results

        return Kernel(run, returns=True, strided=True, wants_boxes=True, takes_16_bits=True)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _meta_of(value: Any) -> Any:
    if isinstance(value, list):
        return [_meta_of(item) for item in value]
    return Meta(value.shape, value.dtype) if is_array(value) else value
