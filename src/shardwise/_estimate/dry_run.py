"""Running a script as one rank of a job that does not exist: no kernel runs, and no byte is sent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise._estimate.clock import Clock, DryRun, current_clock
from shardwise._estimate.machine import COPY_PASSES, Machine, Work
from shardwise._estimate.meta_arrays import Memory, MetaArray, current_memory
from shardwise._estimate.meta_kernels import MetaKernels
from shardwise.core.dispatch.mode_stack import using
from shardwise.dist.comm.tracing import journal, listeners
from shardwise.dist.comm.transport import Messages, Transport, Waits
from shardwise.dist.layout.mesh import Group
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import use_transport
from shardwise.optim import _base as optimizers


class NeedsPeers(BaseException):
    """The script waits for a value that only another rank has. It ends the script, past its `except Exception`."""


class FakeTransport(Transport):
    """Ranks that do whatever this one does."""

    is_real = False

    def __init__(self, rank: int, size: int, machine: Machine) -> None:
        super().__init__(rank, size)
        self.machine, self.overlaps = machine, size > machine.ranks_per_machine

    def non_blocking(self, waits: Waits) -> Transport:
        waits.append(current_clock.get().overlap())
        return self

    def exchange(self, sends: Messages, receives: Messages) -> None:
        self.all_to_all(sends, receives)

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

    def gather_json(self, value: Any, group: Group) -> list[Any]:
        return [value] * len(group)

    def broadcast_json(self, value: Any, root: int, group: Group) -> Any:
        raise NeedsPeers


class _Enough(BaseException):
    """Ends the script, past its own `except Exception`."""


def dry_run(script: Callable[[], object], ranks: int, rank: int, machine: Machine) -> DryRun:
    return simulate(script, FakeTransport(rank, ranks, machine))


def simulate(script: Callable[[], object], transport: FakeTransport, kernels: MetaKernels | None = None) -> DryRun:
    """The step is from the end of an optimizer's first `step` to the end of its second, when all state exists.

    Runs that share their `kernels` share their plans.
    """
    clock, stepped = Clock(transport.machine), list[Any]()
    memory = Memory(on_copy=lambda nbytes: clock.compute(Work(streamed_bytes=COPY_PASSES * nbytes)))
    closed: list[DryRun] = []

    def close() -> None:
        step = clock.step
        step.seconds = clock.now - sum(earlier.seconds for earlier in closed)
        step.peak_bytes, step.resting_bytes = memory.peak, memory.held
        step.parameters = sum({id(p): p.size for optimizer in stepped for p in optimizer._parameters}.values())
        closed.append(step)

    def after_step(optimizer: Any) -> None:
        stepped.append(optimizer)
        if optimizer is stepped[0]:
            close()
            if len(closed) == 2:
                raise _Enough
            closed[0].span = "the script up to its only step, during most of which the optimizer has no state yet"
            clock.step = DryRun("the second training step")

    with (
        use_transport(transport),
        using(kernels or MetaKernels()),
        setting(current_memory, memory),
        setting(current_clock, clock),
        setting(optimizers.after_step, after_step),
        setting(listeners, (clock.communicate,)),
        setting(journal, None),
    ):
        try:
            script()
        except _Enough:
            pass
        except SystemExit as parting:
            if parting.code:
                raise
        except Exception as error:
            error.add_note("(in a dry run, where every number reads as 1)")
            raise
        if not closed:
            close()
    return closed[-1]
