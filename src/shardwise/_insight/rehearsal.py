"""Running a script as one rank of a job that does not exist: no kernel runs, and no byte is sent."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwise._insight.hollow import NEEDS_VALUES, Hollow, hollow, memory
from shardwise._insight.scripts import run_script
from shardwise._insight.trace import trace
from shardwise.core import primitive
from shardwise.core._tape import regrouped
from shardwise.core.dtypes import DType
from shardwise.core.kernel import Kernel
from shardwise.core.planning import Call
from shardwise.dist.context import setting
from shardwise.dist.layout import Array
from shardwise.dist.mesh import Group
from shardwise.dist.tracing import Collective
from shardwise.dist.transport import Messages, Transport
from shardwise.dist.world import use_transport
from shardwise.optim import _base as optimizers


@dataclass
class Rehearsal:
    """What one rank does in a training step, and what it holds."""

    span: str = "the whole script, which never steps an optimizer"
    collectives: list[Collective] = field(default_factory=list)
    flops: int = 0
    peak_bytes: int = 0
    resting_bytes: int = 0  # at the end of the step
    parameters: int = 0  # in all, of those that optimizers step


class _Phantoms(Transport):
    """Ranks that do whatever this one does."""

    is_real = False

    def exchange(self, sends: Messages, receives: Messages) -> None:
        if receives:
            raise NotImplementedError(
                "this needs a value that only another rank has, as a Pipeline does; plan each stage as a job of its own"
            )

    def all_to_all(self, sends: Messages, receives: Messages) -> None:
        for _, buffer in receives:
            if not isinstance(buffer, Hollow) and buffer.dtype.kind in "iu":  # indices, which must stay in range
                buffer.fill(0)

    def all_gather(self, part: Array, whole: Array, counts: Sequence[int], group: Group) -> None:
        if not isinstance(whole, Hollow):
            whole[...] = np.resize(np.asarray(part), whole.size)

    def reduce_scatter(self, whole: Array, part: Array, counts: Sequence[int], group: Group, how: str) -> None:
        part.fill(0)

    def all_reduce(self, term: Array, total: Array, group: Group, how: str) -> None:
        total[...] = term


class _Enough(BaseException):
    """Ends the script, past its own `except Exception`."""


def rehearse(script: Sequence[str], ranks: int, rank: int) -> Rehearsal:
    """The step is from the end of an optimizer's first `step` to the end of its second, when all state exists."""
    steps: list[Rehearsal] = [Rehearsal()]
    stepped: list[Any] = []

    def close(step: Rehearsal) -> None:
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
            steps.append(Rehearsal("the second training step"))

    def count(flops: int) -> None:
        steps[-1].flops += flops

    def stand_in(op: Any, kernel: Kernel, call: Call, stored: list[DType]) -> Kernel:
        return _hollow_kernel(op.name, kernel, call, stored[len(call.operands) :], count)

    hooks = setting(primitive.stand_in, stand_in), setting(optimizers.after_step, after_step)
    with use_transport(_Phantoms(rank, ranks)), hooks[0], hooks[1], trace() as traced:
        try:
            run_script(script[0], script[1:])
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


def _hollow_kernel(name: str, kernel: Kernel, call: Call, dtypes: list[DType], count: Callable[[int], None]) -> Kernel:
    if any(meta._unknown_dims for _, meta in call.outputs):
        raise ValueError(NEEDS_VALUES)
    is_view, flops = kernel.returns and kernel.strided and kernel.takes_halves, _FLOPS.get(name)

    def run(*arguments: Any) -> Any:
        *values, boxes = arguments
        arrays = [
            x for value in values for x in (value if isinstance(value, list) else [value]) if hasattr(x, "strides")
        ]
        for array in arrays:
            memory.count_real(array)
        own = [box for output in call.schema.outputs for box in _listed(getattr(boxes, output, []))]
        outputs = [
            hollow(box.shape, dtype, arrays[0] if is_view and arrays[0].dtype == dtype else None)
            for box, dtype in zip(own, dtypes, strict=True)
        ]
        if flops:
            count(2 * flops(*values, *outputs))
        results = regrouped(outputs, call.lengths)
        return results[0] if len(results) == 1 else results

    return Kernel(run, returns=True, strided=True, wants_boxes=True, takes_halves=True)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _attention(q: Array, k: Array, v: Array) -> int:
    """A causal mask is taken to save nothing, and backward to compute nothing again."""
    return math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


# The multiplications of each op that is a matrix product, from its kernel's arguments.
_FLOPS: dict[str, Callable[..., int]] = {
    "matmul": lambda x, y, out: out.size * x.shape[-1],
    "linear": lambda x, weight, bias, out: out.size * x.shape[-1],
    "_outer_sum": lambda x, y, out: x.size * y.shape[-1],
    "_contract": lambda x, y, xs, ys, *_: math.prod(dict(zip(xs + ys, x.shape + y.shape, strict=True)).values()),
    "grouped_linear": lambda counts, x, weight, bias, out: out.size * x.shape[-1],
    "grouped_outer_sum": lambda counts, x, y, out: x.size * y.shape[-1],
    "_attention": lambda q, k, v, *_: _attention(q, k, v),
    "_attention_grad": lambda upstream, q, k, v, *_: 2 * _attention(q, k, v),
}
