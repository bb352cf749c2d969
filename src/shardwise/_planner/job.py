"""The training step to plan, and dry runs of it that leave its model as it was."""

import contextlib
import copy
import gc
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

from shardwise._estimate.clock import DryRun
from shardwise._estimate.dry_run import FakeTransport, simulate
from shardwise._estimate.machine import Machine
from shardwise._estimate.meta_arrays import MetaArray
from shardwise._estimate.meta_kernels import MetaKernels
from shardwise._functions.creation import filled
from shardwise._functions.random import key_source
from shardwise.core.errors import describe
from shardwise.core.tensor._tensor import Tensor, host_piece, piece_of, placeholder
from shardwise.core.tensor.parameter import hold_copy, hold_lazily, live_modules, restorer
from shardwise.core.tree import leaves, map_leaves
from shardwise.dist.devices import CPU
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placements
from shardwise.dist.layout.tiling import Tiling
from shardwise.dist.runtime.context import setting
from shardwise.nn import Module
from shardwise.optim._base import Optimizer, optimizers

# Setting `requires_grad` also drops the copies that ops have resharded, which in a dry run are another rank's.
_TENSOR_STATE = "_lineage", "grad", "requires_grad", "_zero", "_grad_tiling", "_grad_hook", "_read_hook"
_CONTAINERS = list, dict, set, deque, OrderedDict, defaultdict


@dataclass
class Job:
    model: Module
    inputs: tuple[Any, ...]
    loss_fn: Callable[..., Any]
    make_optimizer: Callable[[list[Tensor]], Optimizer]
    machine: Machine
    ranks: int
    _kernels: MetaKernels = field(default_factory=MetaKernels)

    def __post_init__(self) -> None:
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        self.batch = [x for x in leaves(self.inputs) if is_batch(x)]
        if not self.batch and (hiding := [x for x in leaves(self.inputs) if _hides_a_batch(x)]):
            raise TypeError(
                f"the batch within a {type(hiding[0]).__name__} could not be split; "
                f"pass its tensors or arrays by themselves, or in lists, tuples or dicts"
            )
        self._tensors = _live_tensors() | {*self.parameters.values()}

    def dry_run(
        self,
        work: Callable[[list[Tensor]], object],
        mesh: ProcessMesh | None = None,
        placements: Mapping[str | int, Placements] | None = None,
    ) -> DryRun:
        """Of `work(batch)`. `placements` are by the parameters' names, and by the places in the batch."""

        def tiling(key: str | int | None, x: Any) -> Tiling:
            if mesh is None or placements is None:
                return Tiling.of(None, x.shape)
            return Tiling.placed(mesh, x.shape, placements.get(key) if key is not None else None, x.dtype)

        def script() -> None:
            for name, parameter in self.parameters.items():
                parameter.grad = None
                hold_lazily(parameter, tiling(name, parameter), parameter.dtype, CPU, filled(0))
            for module in self.model.modules():
                vars(module).pop("_call_through", None)  # an earlier plan's
            self.model._detach_buffers()
            for buffer in Module.buffers(self.model):
                hold_copy(buffer, buffer, tiling(None, buffer), CPU)
            work([_blank(x, tiling(place, x)) for place, x in enumerate(self.batch)])

        transport = FakeTransport(0 if mesh is None else mesh.process_ids[0], self.ranks, self.machine)
        with self._preserved(), setting(key_source, lambda generator: np.zeros(2, np.uint64)):
            return simulate(script, transport, self._kernels)

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        loss = self.loss_fn(*with_batch(self.inputs, batch))
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise TypeError(
                f"the loss must be a tensor of one element, got {describe(loss)}; unless model(*inputs) gives it, "
                f"pass a loss_fn that takes the inputs and does"
            )
        return loss

    def void_leftovers(self) -> None:
        """Make it an error to read a tensor that the dry runs have left where they cannot undo it, as in a cache."""
        for x in _live_tensors() - self._tensors:
            if x._initializer is None and (x.is_dist() or isinstance(piece_of(x, rounded=False).array, MetaArray)):
                hold_lazily(x, x._tiling, x.dtype, x.device, _refuse)
            x.requires_grad = x.requires_grad  # see _TENSOR_STATE

    @contextlib.contextmanager
    def _preserved(self) -> Iterator[None]:
        """A dry run would leave its meta arrays in whatever it creates, changes, reshards or gives a gradient."""
        roots = [self.model, *live_modules.values()]  # the loss may run others, such as a teacher
        modules = {id(module): module for root in roots for module in (root, *Module.children(root))}
        undo = [*map(_tensor_restorer, self._tensors), attribute_restorer(modules.values())]
        undo += partial(random.setstate, random.getstate()), partial(np.random.set_state, np.random.get_state(False))
        owners = {id(p): optimizers[id(p)] for p in self.parameters.values() if id(p) in optimizers}
        try:
            yield
        finally:
            for restore in undo:
                restore()
            optimizers.update(owners)


def is_batch(value: Any) -> bool:
    """Whether it is an input to be placed. Others, such as numbers, are passed on as they are."""
    return isinstance(value, Tensor | np.ndarray)


def _hides_a_batch(value: Any) -> bool:
    if isinstance(value, Mapping):  # as transformers' tokenizers return
        return any(map(is_batch, value.values()))
    return is_dataclass(value) and any(is_batch(getattr(value, each.name, None)) for each in fields(value))


def with_batch(inputs: tuple[Any, ...], batch: Iterable[Tensor]) -> tuple[Any, ...]:
    parts = iter(batch)
    return map_leaves(lambda x: next(parts) if is_batch(x) else x, inputs)


def _blank(like: Any, tiling: Tiling) -> Tensor:
    dtype = like.dtype if isinstance(like, Tensor) else host_piece(np.empty(0, like.dtype)).dtype
    blank = filled(0)(placeholder(tiling, dtype, int(tiling.layout.mesh is not None)))
    return blank.requires_grad_(getattr(like, "requires_grad", False))


def _refuse(template: Tensor) -> Tensor:
    raise RuntimeError(
        f"this {template._spec} has no values: it was made and kept while auto_shard ran the loss without computing. "
        f"Clear the cache that holds it after auto_shard(), or keep it in an attribute of a module"
    )


def _live_tensors() -> set[Tensor]:
    """A loss may reach any, through a closure or a global."""
    return {x for x in gc.get_objects() if issubclass(type(x), Tensor) and x._spec is not None}


def _tensor_restorer(tensor: Tensor) -> Callable[[], None]:
    restore_value, state = restorer(tensor), {name: getattr(tensor, name) for name in _TENSOR_STATE}
    stamp = tensor._version, tensor._initializer

    def restore() -> None:
        if (tensor._version, tensor._initializer) != stamp:
            restore_value()
        for name, value in state.items():
            setattr(tensor, name, value)

    return restore


def attribute_restorer(modules: Iterable[Module]) -> Callable[[], None]:
    """Their attributes, and what is in those that are plain containers, such as a cache or a list of losses."""
    containers = [x for module in modules for x in (vars(module), *vars(module).values()) if type(x) in _CONTAINERS]
    return partial(_refill, [(container, copy.copy(container)) for container in containers])


def _refill(contents: list[tuple[Any, Any]]) -> None:
    for container, content in contents:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(content)
