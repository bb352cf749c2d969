"""The experts of an MoE layer. Their parameters are stacked along dimension 0, so that `Shard(0)` spreads them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardwise.core.dispatch.autocast import is_autocast
from shardwise.core.dispatch.mode_stack import current_modes, planning_as
from shardwise.core.tensor._tensor import Tensor, from_piece
from shardwise.core.tensor.parameter import Parameter, convert
from shardwise.dist.layout.tiling import Box, Piece, Tiling
from shardwise.dist.runtime.world import get_rank
from shardwise.nn._expert_draws import Streams
from shardwise.nn._layers import for_inputs, parameter
from shardwise.nn._module import Module


class Experts(Module):
    """Two-layer MLPs. If `gated`, a third matrix gives the gate of a SwiGLU."""

    adapter: Module | None = None

    def __init__(self, width: int, hidden: int, count: int, gated: bool, bias: bool) -> None:
        def product(n_in: int, n_out: int) -> tuple[Parameter, Parameter | None]:
            weight = parameter((count, n_in, n_out), for_inputs(n_in))
            return weight, parameter((count, n_out), for_inputs(n_in)) if bias else None

        self.up_weight, self.up_bias = product(width, hidden)
        self.down_weight, self.down_bias = product(hidden, width)
        if gated:
            self.gate_weight, self.gate_bias = product(width, hidden)

    def stacks(self) -> tuple[list[Any], list[Any] | None]:
        """The matrices of up, down and gate, and their biases."""
        weights, biases = [self.up_weight, self.down_weight], [self.up_bias, self.down_bias]
        if "gate_weight" in vars(self):
            weights, biases = [*weights, self.gate_weight], [*biases, self.gate_bias]
        return weights, None if self.up_bias is None else biases


def stacked(modules: Sequence[Module]) -> Module:
    """A tree of modules like the first, whose parameters stack those of all."""
    if not all(isinstance(module, Module) for module in modules):
        raise TypeError("experts must be a list of Modules")
    forms = [[(name, p.shape, p.dtype, p.requires_grad) for name, p in m.named_parameters()] for m in modules]
    trees = [[name for name, _ in module.named_modules()] for module in modules]
    if not forms[0] or any(form != forms[0] for form in forms) or any(tree != trees[0] for tree in trees):
        raise ValueError("the experts must have parameters, with the same names, shapes, dtypes and requires_grad")
    if not all(isinstance(value, Parameter) for module in modules for value in module.state_dict().values()):
        raise ValueError("only the experts' parameters are stacked and saved; make each buffer a frozen Parameter")
    columns = list(zip(*(module.parameters() for module in modules), strict=True))
    if any(p.is_dist() for column in columns for p in column):
        raise ValueError("the experts must have no mesh yet; place them with the layer, by shard_layer")
    if len({p for column in columns for p in column}) < len(columns) * len({*map(id, modules)}):
        raise ValueError("the experts share a parameter, which stacking would untie; apply that part outside the layer")
    parts = {id(part): copy.copy(part) for part in modules[0].modules()}
    swapped = parts | {id(column[0]): _stack(column) for column in columns}
    for part in parts.values():
        vars(part).update({name: swapped[id(value)] for name, value in vars(part).items() if id(value) in swapped})
    return parts[id(modules[0])]


class Runner:
    """Runs one of the user's experts on its rows, with its slices of the stacks in place of its parameters."""

    def __init__(self, modules: Sequence[Module], stacks: Module) -> None:
        self._modules, self._modes = modules, [module.training for module in stacks.modules()]
        self._streams, self._callers = Streams(), current_modes()

    def __call__(self, expert: int, rows: Tensor, numbers: Tensor, slices: list[Tensor]) -> Any:
        module = self._modules[expert]
        swapped = dict(zip(module.parameters(), slices, strict=True))
        initializers = {original: original._initializer for original in swapped}
        for part, training in zip(module.modules(), self._modes, strict=True):
            part.training = training
        try:
            for original in swapped:
                original._initializer = _refuse
            with substituted(module, swapped), planning_as(self._callers):
                result = self._streams.run(expert, module, rows, numbers)
            return result.astype(rows.dtype) if is_autocast(self._callers) and isinstance(result, Tensor) else result
        finally:
            for original, initializer in initializers.items():
                original._initializer = initializer


@contextmanager
def substituted(module: Module, values: Mapping[Parameter, Tensor]) -> Iterator[None]:
    """Within this block, the attributes that name one of these parameters give its value instead."""
    places = [
        (vars(part), name, p)
        for part in module.modules()
        for name, p in vars(part).items()
        if isinstance(p, Parameter) and p in values
    ]
    try:
        for attributes, name, original in places:
            attributes[name] = values[original]
        yield
    finally:
        for attributes, name, original in places:
            attributes[name] = original


def _refuse(template: Tensor) -> Tensor:
    raise ValueError("an expert read a parameter other than through its attribute, so it would never be trained")


def _stack(column: Sequence[Parameter]) -> Parameter:
    """Lazy, so that a rank creates only its own experts."""
    sources = [Parameter(source) for source in column]

    def values(template: Tensor) -> Tensor:
        box, array = template._tiling.box_of(get_rank()), None
        if box is not None:
            array, within = np.empty(box.shape, template.dtype), box.within(Box.whole(template.shape))
            for row, source in enumerate(sources[within[0]]):
                array[row] = source.numpy()[within[1:]]
        return from_piece(Piece(array, template._tiling, template.dtype))

    stack = Parameter._lazy(Tiling.of(None, (len(column), *column[0].shape)), column[0].dtype, values)
    convert(stack, stack.dtype, column[0].device)
    return stack.requires_grad_(column[0].requires_grad)
