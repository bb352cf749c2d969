"""`sw.auto_shard`, and the plan that it returns."""

import glob
import math
import re
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, TypeVar

from shardwise._debug.tables import placed, size, table
from shardwise._estimate.estimate import SUMMARY, summary
from shardwise._estimate.resources import device_memory, job_machine
from shardwise._functions.placing import shard_tensor
from shardwise._parallel.shard_layer import shard_layer
from shardwise._planner.dimensions import Dimension, pattern_of
from shardwise._planner.job import Job, is_batch, with_batch
from shardwise._planner.search import Search, Trial
from shardwise._planner.strategy import Strategy, recompute_block
from shardwise.core.errors import describe, naming
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.parameter import Parameter
from shardwise.core.tree import leaves
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placement, Replicate
from shardwise.dist.runtime.world import current_transport, get_world_size, require_usable
from shardwise.nn import Module
from shardwise.optim._base import Optimizer
from shardwise.optim._optimizers import AdamW

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

# Set by `shardwise plan --search`, which takes a script's job and its limit from here.
intercept: ContextVar[Callable[[Job, float], None] | None] = ContextVar("intercept", default=None)

_RUNNERS_UP = 4


class Plan:
    """What `auto_shard` has chosen. Print it to see that, with the predicted cost and the runners-up.

    Attributes:
        mesh: The mesh.
        placements: The parameters' placements, as a dict for `shard_layer`.
        input_placements: The placements of each tensor or array among the inputs.
        zero_stage: The ZeRO stage, or 0 for none.
        zero_axis: The name of the mesh axis along which that splits, or None.
        recomputed: The names of the modules that run under `recompute`.
        step_seconds: The predicted time of a step.
        peak_bytes: The predicted peak of a rank's tensors.
        sent_bytes: What a rank is predicted to send in a step.
    """

    def __init__(self, job: Job, search: Search, trials: list[Trial]) -> None:
        (strategy, step), self._trials = trials[0], trials[: 1 + _RUNNERS_UP]
        chosen, whole = strategy.placements(), [Replicate()] * strategy.mesh.ndim
        self._model, self._strategy, self._shapes = job.model, strategy, [x.shape for x in job.batch]
        self.mesh = strategy.mesh
        self.placements = _patterns(job.model, chosen, list(whole))
        self.input_placements = [chosen.get(place, list(whole)) for place in range(len(job.batch))]
        self.zero_stage = strategy.zero_stage
        self.zero_axis = self.mesh.dim_names[strategy.zero_axis] if strategy.zero_stage else None
        self.recomputed = list(search.blocks)[: strategy.recomputed]
        self.step_seconds, self.peak_bytes, self.sent_bytes = step.seconds, step.peak_bytes, step.sent

    def optimizer(self, optimizer: AnyOptimizer) -> AnyOptimizer:
        """Apply the plan's ZeRO stage to an optimizer of the model's parameters, and return it."""
        with naming("Plan.optimizer", optimizer=optimizer):
            if not isinstance(optimizer, Optimizer):
                raise TypeError("pass an optimizer, such as optim.AdamW(model.parameters())")
        self._strategy.shard_optimizer(optimizer, self._model)
        return optimizer

    def shard_inputs(self, *inputs: Any) -> tuple[Any, ...]:
        """A batch, placed as planned and on the model's device. Its lengths may differ from the planned ones."""
        batch = [x for x in leaves(inputs) if is_batch(x)]
        with naming("Plan.shard_inputs", inputs=list(inputs)):
            if [x.ndim for x in batch] != [*map(len, self._shapes)]:
                raise ValueError(f"the plan is for tensors or arrays like those of the shapes {self._shapes}")
        device = _device_of(self._model)
        pairs = zip(batch, self.input_placements, strict=True)
        return with_batch(inputs, [shard_tensor(x, self.mesh, placements, device=device) for x, placements in pairs])

    def __repr__(self) -> str:
        recomputed = ", ".join(
            self.recomputed if len(self.recomputed) < 4 else [self.recomputed[0], "...", self.recomputed[-1]]
        )
        facts = [
            ("mesh", _mesh_text(self.mesh)),
            *(
                (f"input {list(shape)}", placed(own))
                for shape, own in zip(self._shapes, self.input_placements, strict=True)
            ),
            *((pattern, placed(own)) for pattern, own in self.placements.items()),
            ("ZeRO", f"stage {self.zero_stage} along {self.zero_axis}" if self.zero_stage else "none"),
            ("recomputed", recomputed or "nothing"),
            (
                "predicted",
                f"{self.step_seconds:.3g} s a step, a peak of {size(self.peak_bytes)}, {size(self.sent_bytes)} sent",
            ),
        ]
        rows = [(*summary(step), *_described(strategy)) for strategy, step in self._trials]
        heading = *SUMMARY, "mesh", "ZeRO", "recomputed", "what the axes split"
        return f"{table(facts)}\n\nThe plan and its runners-up, for each rank\n{table([heading, *rows], range(3))}"


def auto_shard(
    model: Module,
    mesh: ProcessMesh,
    *inputs: Any,
    memory_limit: str | float | None = None,
    loss_fn: Callable[..., Tensor] | None = None,
    make_optimizer: Callable[[list[Tensor]], Optimizer] = AdamW,
) -> Plan:
    """Place `model` on `mesh` in the way that is predicted to train fastest within the memory, and return the plan.

    Every rank calls it, and gets the same plan. It runs the model's Python several times on tensors without values, so
    nothing is computed and no weight is created. If no plan fits, it raises `MemoryError` and changes nothing.

    Args:
        model: The module to place. `model(*inputs)` must give the loss, unless there is a `loss_fn`.
        mesh: The ranks to use. The names of its axes do not matter.
        inputs: A global batch. Only the shapes and dtypes of its tensors and arrays are used.
        memory_limit: For the tensors of one rank, in bytes or as in "12 GiB". By default it is a rank's share of its
            machine's or GPU's memory.
        loss_fn: Takes the inputs and gives the loss, in place of `model`.
        make_optimizer: Makes an optimizer like the one that will train the model, from a list of parameters.
    """
    with naming("auto_shard", memory_limit=memory_limit):
        if not isinstance(model, Module) or not any(True for _ in model.parameters()):
            raise TypeError(f"model must be an nn.Module with parameters, got {describe(model)}")
        if any(parameter._zero is not None for parameter in model.parameters()):
            raise ValueError("ZeRO has split the model already; call it first, and then plan.optimizer()")
        if not (loss_fn is None or callable(loss_fn)) or not callable(make_optimizer):
            raise TypeError("loss_fn and make_optimizer must be functions")
        require_usable(mesh)
        limit = _share_of_memory(_device_of(model)) if memory_limit is None else parse_size(memory_limit)
        job = Job(model, inputs, loss_fn or model, make_optimizer, job_machine(), get_world_size())
    if (take := intercept.get()) is not None:
        take(job, limit)
    try:
        plan = plan_for(job, mesh, limit)
    finally:
        job.void_leftovers()
    shard_layer(model, mesh, plan.placements)
    for module in model.modules():
        vars(module).pop("_call_through", None)
    for name in plan.recomputed:
        model.get_submodule(name)._call_through = recompute_block
    return plan


def plan_for(job: Job, mesh: ProcessMesh | None, limit: float) -> Plan:
    """It leaves the model as it is. Without a mesh, it chooses that too."""
    search = Search(job, limit)
    return Plan(job, search, search.best(mesh))


def parse_size(given: Any) -> float:
    """Bytes, from a number of them or from a text such as "12 GiB" or "500MB"."""
    amount = float(given) if isinstance(given, Real) and not isinstance(given, bool) else math.nan
    if isinstance(given, str) and (parts := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([kmgt])(i?)b|b?)\s*", given.lower())):
        amount = float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " ")
    if not amount > 0:
        raise ValueError(f'a size must be a positive number of bytes, or a text such as "12 GiB"; got {given!r}')
    return amount


def _device_of(model: Module) -> str:
    return next(iter(model.parameters())).device


def _share_of_memory(device: str) -> float:
    """Of all the memory and not of what is free, so that a job plans alike each time."""
    if not current_transport.get().is_real:
        return math.inf
    place, _, nbytes = device_memory(device)
    found = all_gather_json([place, nbytes], "of memory sizes")
    sharers = Counter(name for name, _ in found)
    return min(nbytes / sharers[name] for name, nbytes in found)


def _patterns(
    model: Module, chosen: dict[str | int, list[Placement]], whole: list[Placement]
) -> dict[str, list[Placement]]:
    """One for all the parameters whose names differ only in numbers, wherever that matches no other."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    tensors = [*model._members(Parameter), *model._all_buffers()]
    wanted = {name: chosen.get(names.get(id(tensor), ""), whole) for name, tensor in tensors}
    patterns: dict[str, list[Placement]] = {}
    done = {name for name in names.values() if wanted[name] == whole}
    for name in names.values():
        if name not in done:
            # From a wildcard for all of its numbers, to one for none.
            for count in range(name.count(".") + 1, -1, -1):
                pattern = pattern_of(glob.escape(name), count) if count else glob.escape(name)
                matched = [x for x in wanted if fnmatchcase(x, pattern) or fnmatchcase(f".{x}", pattern)]
                if not count or (len(matched) > 1 and all(wanted[other] == wanted[name] for other in matched)):
                    patterns[pattern] = wanted[name]
                    done.update(matched if count else [name])
                    break
    return patterns | {"*": whole}


def _mesh_text(mesh: ProcessMesh) -> str:
    return ",".join(f"{name}={length}" for name, length in zip(mesh.dim_names, mesh.shape, strict=True))


def _described(strategy: Strategy) -> tuple[str, ...]:
    names = strategy.mesh.dim_names
    splits = [f"{name}: {' '.join(map(_label, own))}" for name, own in zip(names, strategy.splits, strict=True) if own]
    zero = f"{strategy.zero_stage} on {names[strategy.zero_axis]}" if strategy.zero_stage else "-"
    return _mesh_text(strategy.mesh), zero, str(strategy.recomputed or "-"), "; ".join(splits) or "nothing"


def _label(dimension: Dimension) -> str:
    """One of its tensors, with the dimension's place there."""
    key, dim = min(dimension.members.items(), key=lambda member: isinstance(member[0], str))
    return f"{'.'.join(key.removesuffix('.weight').split('.')[-2:]) if isinstance(key, str) else 'input'}[{dim}]"
