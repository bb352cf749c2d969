"""One step of a pipeline, as one rank takes part in it."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shardwise._functions.random import branch, next_key
from shardwise._parallel.pipeline import tying
from shardwise._parallel.pipeline.loss import BatchLoss
from shardwise._parallel.pipeline.schedule import Event, events
from shardwise._parallel.pipeline.transfer import announce, tell, transfer
from shardwise.core.autograd._tape import backward
from shardwise.core.autograd.grad_mode import no_grad, recording
from shardwise.core.errors import describe
from shardwise.core.tensor._tensor import Tensor, as_tensor, from_piece, host_piece, placed_copy
from shardwise.core.tensor.dtypes import arithmetic_dtype, is_float
from shardwise.dist.layout.mesh import ProcessMesh, same_grid
from shardwise.dist.layout.tiling import Tiling
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import get_rank, ranks_of
from shardwise.nn import Module

current_stage: ContextVar[int | None] = ContextVar("stage", default=None)  # whose forward pass is running


class Run:
    def __init__(
        self,
        stages: list[Module],
        meshes: list[ProcessMesh | None],
        loss_fn: Callable[[Any, Any], Tensor],
        make_loss: Callable[[], BatchLoss],
        arguments: list[list[Tensor]],
    ) -> None:
        self._stages, self._meshes, self._count = stages, meshes, len(arguments)
        self._last, self._key = len(stages) - 1, next_key(None)
        self._is_mine = [get_rank() in ranks_of(mesh) for mesh in meshes]
        self._modules = [[stage] for stage in stages]
        if isinstance(loss_fn, Module):
            self._modules[-1].append(loss_fn)
        self._tied = [tying.copy_tied(modules, mesh) for modules, mesh in zip(self._modules, meshes, strict=True)]
        self._loss = make_loss() if self._is_mine[-1] else None
        # By (stage, micro-batch). What a pass needs waits here until that pass, and no longer.
        self._inputs: dict[tuple[int, int], list[Any]] = {(0, i): given for i, given in enumerate(arguments)}
        self._outputs: dict[tuple[int, int], list[Any]] = {}
        self._seeds: dict[tuple[int, int], list[Any]] = {}
        self._outgoing: dict[int, list[Any]] = {}  # by stage

    def execute(self, schedule: str) -> Tensor:
        for event in events(schedule, len(self._stages), self._count, recording.get()):
            if event.is_transfer:
                self._transfer(event)
            elif self._is_mine[event.stage]:
                (self._backward if event.is_backward else self._forward)(event.stage, event.micro_batch)
        if recording.get():
            for tied in (tied for copies in self._tied for tied in copies):
                tying.send_gradient(tied)
            self._announce_gradients()
        return self._shared_loss()

    def _forward(self, stage: int, index: int) -> None:
        inputs = self._inputs[stage, index] if recording.get() else self._inputs.pop((stage, index))
        # Each pass has random streams of its own, so that they depend neither on the schedule nor on who runs it.
        with tying.using(self._tied[stage]), branch(self._key, stage, index), setting(current_stage, stage):
            result = self._stages[stage](*inputs)
            if stage == self._last and self._loss is not None:
                result, weight = self._loss.add(result, index)
                seed = as_tensor(weight, result.dtype, result.device).reshape(result.shape) if weight else None
                self._seeds[stage, index] = [seed]
        outputs = _checked(result, stage, self._meshes[stage])
        if stage != self._last:
            self._outgoing[stage] = outputs
        if recording.get():
            self._outputs[stage, index] = outputs

    def _backward(self, stage: int, index: int) -> None:
        pairs = zip(self._outputs.pop((stage, index)), self._seeds.pop((stage, index)), strict=True)
        wanted = [(output, seed) for output, seed in pairs if seed is not None and output.requires_grad]
        with tying.using(self._tied[stage]):  # `recompute` runs the stage again
            backward([output for output, _ in wanted], [seed for _, seed in wanted])
        self._outgoing[stage] = [_gradient(value) for value in self._inputs.pop((stage, index))]

    def _transfer(self, event: Event) -> None:
        source, target = event.stage, event.stage + (-1 if event.is_backward else 1)
        if self._is_mine[source] or self._is_mine[target]:
            values = transfer(self._outgoing.pop(source, []), self._meshes[source], self._meshes[target])
            if self._is_mine[target]:
                (self._seeds if event.is_backward else self._inputs)[target, event.micro_batch] = values

    def _announce_gradients(self) -> None:
        """Ranks outside a stage get its gradients without data, so that all of them clip and step the same ones."""
        for modules, mesh in zip(self._modules, self._meshes, strict=True):
            own = [p for m in modules for p in m.parameters() if mesh and same_grid(p.process_mesh or mesh, mesh)]
            for parameter, grad in zip(own, announce([p.grad for p in own], mesh, *self._meshes), strict=True):
                parameter.grad = grad

    def _shared_loss(self) -> Tensor:
        """In the dtype of the last parameter, which even a rank outside all stages knows."""
        dtypes = [p.dtype for stage in self._stages for p in stage.parameters() if is_float(p.dtype)]
        outcome = [math.nan, True] if self._loss is None else [self._loss.value, self._loss.is_exact()]
        loss, is_exact = tell(outcome, self._meshes[-1], *self._meshes)
        if not is_exact:
            raise ValueError(
                "Pipeline.step: a built-in loss in loss_fn is a mean over a total that could not be worked out from "
                "the targets, so this step's gradients are wrongly weighted. Make its labels out of the targets with "
                "tensor ops, or pass weight_fn(targets), which gives a micro-batch's total"
            )
        mesh = None if None in self._meshes else ProcessMesh(ranks_of(*self._meshes))
        piece = host_piece(loss, arithmetic_dtype(dtypes[-1]) if dtypes else None)
        return from_piece(placed_copy(piece, Tiling.of(mesh, ())))


@no_grad()
def predict(stages: list[Module], meshes: list[ProcessMesh | None], values: list[Any]) -> Any:
    """One pass through all the stages."""
    key, rank, is_single = next_key(None), get_rank(), True
    for number, (stage, mesh) in enumerate(zip(stages, meshes, strict=True)):
        if number and rank in ranks_of(meshes[number - 1], mesh):
            values = transfer(values, meshes[number - 1], mesh)
        with tying.using(tying.copy_tied([stage], mesh)), branch(key, number), setting(current_stage, number):
            result = stage(*values) if rank in ranks_of(mesh) else ()
        values, is_single = _checked(result, number, mesh), isinstance(result, Tensor)
    outputs = announce(values, meshes[-1], *meshes)
    return outputs[0] if tell(is_single, meshes[-1], *meshes) else tuple(outputs)


def _gradient(value: Tensor | None) -> Tensor | None:
    """In the dtype in which the value came, though a 16-bit leaf collects its gradient in float32."""
    if value is None or value.grad is None:
        return None
    return value.grad if value.grad.dtype == value.dtype else value.grad.astype(value.dtype)


def _checked(result: Any, stage: int, mesh: ProcessMesh | None) -> list[Tensor | None]:
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    for value in outputs:
        if value is None and result is not None:
            continue
        if not isinstance(value, Tensor) or value._spec.layout.per_rank:
            raise TypeError(f"Pipeline: stage {stage} must return global tensors, not {describe(value)}")
        if mesh and not same_grid(value.process_mesh or mesh, mesh):
            raise ValueError(f"Pipeline: stage {stage} runs on {mesh}, but its result is on {value.process_mesh}")
    return outputs
