"""The Pipeline module: its arguments, and how a batch is cut up."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwise._parallel.pipeline.loss import BatchLoss, Targets
from shardwise._parallel.pipeline.run import Run, predict
from shardwise._parallel.pipeline.schedule import SCHEDULES
from shardwise._parallel.pipeline.transfer import carried_over
from shardwise.core.autograd.grad_mode import recording
from shardwise.core.errors import naming
from shardwise.core.tensor._tensor import Tensor, as_tensor
from shardwise.dist.devices import CPU
from shardwise.dist.layout.mesh import ProcessMesh, same_grid
from shardwise.dist.runtime.world import current_transport
from shardwise.nn import Module, ModuleList


class Pipeline(Module):
    """Runs `stages` one after another, each only on the mesh where `shard_layer` put it, over micro-batches.

    A stage returns a tensor, or a tuple of tensors and None, which are the next one's arguments.
    `loss_fn(output, targets)` gives a micro-batch's mean loss, in which built-in losses count as they would in the
    whole batch. A mean of your own is taken to be over the labels other than -100 for integer targets, and otherwise
    over the samples. `weight_fn(targets)` overrules both, and says how much all of the loss is a mean over. `schedule`
    is "1f1b" or "gpipe".
    """

    def __init__(
        self,
        stages: Sequence[Module],
        loss_fn: Callable[[Any, Any], Tensor],
        micro_batches: int,
        schedule: str = "1f1b",
        *,
        weight_fn: Callable[[Any], Tensor | float] | None = None,
    ) -> None:
        with naming("Pipeline", micro_batches=micro_batches, schedule=schedule):
            self.stages = ModuleList(stages)
            if not len(self.stages) or not callable(loss_fn):
                raise TypeError("it needs a list of one or more Modules, and a function loss_fn(output, targets)")
            if not isinstance(micro_batches, int | np.integer) or micro_batches < 1:
                raise ValueError("micro_batches must be a positive integer")
            if not isinstance(schedule, str) or schedule.lower() not in SCHEDULES:
                raise ValueError(f"schedule must be one of {SCHEDULES}")
        self.loss_fn, self.micro_batches, self.schedule = loss_fn, int(micro_batches), schedule.lower()
        self._weight_fn = weight_fn

    def forward(self, *inputs: Any) -> Any:
        """The last stage's output for the whole batch, without gradients, and without data outside that stage."""
        with naming("Pipeline", inputs=list(inputs)):
            meshes = _meshes(self.stages)
            given = [_spread(_beside(x, self.stages), meshes[0]) for x in inputs]
        return predict(list(self.stages), meshes, given)

    def step(self, inputs: Any, targets: Any) -> Tensor:
        """Add the batch's gradients to `.grad`, or under `no_grad()` only evaluate it, and return its loss.

        All the stages' ranks call it with the global batch: a tensor or array each, or tuples of them, with samples
        along dimension 0. The loss is replicated on those ranks.
        """
        with naming("Pipeline.step", inputs=inputs, targets=targets):
            meshes = _meshes(self.stages)
            sides = (inputs, self.stages), (targets, self.stages[::-1])
            given = [[_beside(x, stages) for x in (side if _is_several(side) else [side])] for side, stages in sides]
            lengths = {x.shape[:1] for side in given for x in side}
            if len(lengths) != 1 or lengths & {(), (0,)} or not all(given):
                raise ValueError("inputs and targets must have the same number of samples, at least 1, in dimension 0")
            if recording.get() and any(x.requires_grad for side in given for x in side):
                raise ValueError("no gradient leaves a pipeline; detach the batch, or compute it in the first stage")
        ((samples,),) = lengths
        count = min(self.micro_batches, samples)

        def packed(labels: list[Tensor]) -> Targets:
            return tuple(labels) if _is_several(targets) else labels[0]

        arguments, parts = [], []
        for span in itertools.pairwise(samples * index // count for index in range(count + 1)):
            arguments.append(_cut(given[0], *span, meshes[0]))
            parts.append(packed(_cut(given[1], *span, meshes[-1])))
        whole = packed([_spread(x, meshes[-1]) for x in given[1]])
        weight_fn = self._weight_fn if current_transport.get().is_real else lambda targets: 1  # a dry run has no labels
        make_loss = functools.partial(BatchLoss, self.loss_fn, weight_fn, whole, parts)
        return Run(list(self.stages), meshes, self.loss_fn, make_loss, arguments).execute(self.schedule)


def _meshes(stages: ModuleList) -> list[ProcessMesh | None]:
    """Where each stage runs. One with neither a mesh nor parameters joins its neighbour."""
    meshes = []
    for stage in stages:
        homes = Counter(parameter.process_mesh for parameter in stage.parameters() if parameter.is_dist())
        meshes.append(stage._placed_on or (homes.most_common(1)[0][0] if homes else None))
    previous = next(filter(None, meshes), None)
    for number, stage in enumerate(stages):
        if previous and not all(parameter.is_dist() for parameter in stage.parameters()):
            raise ValueError(f"stage {number} has parameters with no mesh; place each stage with shard_layer")
        previous = meshes[number] = meshes[number] or previous
    users = Counter(parameter for stage in stages for parameter in stage.parameters())
    for number, (stage, mesh) in enumerate(zip(stages, meshes, strict=True)):
        for name, parameter in stage.named_parameters():
            if mesh and users[parameter] == 1 and not same_grid(parameter.process_mesh or mesh, mesh):
                raise ValueError(
                    f"stage {number} runs on {mesh}, but its {name} is on {parameter.process_mesh}; "
                    f"shard_layer moves a placed parameter only if a pattern, such as '*', matches it"
                )
    return meshes


def _beside(data: Any, stages: Module) -> Tensor:
    """An array goes to the device of the first parameter."""
    return as_tensor(data, device=next((parameter.device for parameter in stages.parameters()), CPU))


def _is_several(value: Any) -> bool:
    if isinstance(value, Mapping):
        raise TypeError(
            "inputs and targets must each be a tensor, an array or a tuple of them; take them from the dict"
        )
    return isinstance(value, tuple) or (isinstance(value, list) and any(getattr(x, "ndim", 0) for x in value))


def _cut(tensors: list[Tensor], start: int, stop: int, mesh: ProcessMesh | None) -> list[Tensor]:
    """A slice of a split batch would lie on few ranks, so it is spread again."""
    return [_spread(x[start:stop], mesh) for x in tensors]


def _spread(x: Tensor, mesh: ProcessMesh | None) -> Tensor:
    return x._resharded(carried_over(x._tiling, mesh)) if x.is_dist() and mesh else x
