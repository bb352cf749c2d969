"""The experts of an MoE layer. Their parameters are stacked along dimension 0, so that `Shard(0)` spreads them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardwise._random import branch, next_key
from shardwise.core._tensor import Tensor, from_piece, piece_of
from shardwise.core.parameter import Parameter
from shardwise.dist.layout import Piece, Tiling
from shardwise.dist.world import get_rank
from shardwise.nn._layers import for_inputs, parameter
from shardwise.nn._module import Module


class Experts(Module):
    """Two-layer MLPs. If `gated`, a third matrix gives the gate of a SwiGLU."""

    def __init__(self, width: int, hidden: int, count: int, gated: bool) -> None:
        self.up_weight = parameter((count, width, hidden), for_inputs(width))
        self.up_bias = parameter((count, hidden), for_inputs(width))
        self.down_weight = parameter((count, hidden, width), for_inputs(hidden))
        self.down_bias = parameter((count, width), for_inputs(hidden))
        if gated:
            self.gate_weight = parameter((count, width, hidden), for_inputs(width))
            self.gate_bias = parameter((count, hidden), for_inputs(width))

    def stacks(self) -> list[Tensor]:
        gate = [self.gate_weight, self.gate_bias] if hasattr(self, "gate_weight") else []
        return [self.up_weight, self.up_bias, self.down_weight, self.down_bias, *gate]


def stacked(modules: Sequence[Module]) -> tuple[Module, tuple[Module, ...]]:
    """A module like the first whose parameters stack those of all, and a copy of each that refers to the stacks."""
    if not all(isinstance(module, Module) for module in modules):
        raise TypeError("experts must be a list of Modules")
    forms = [[(name, p.shape, p.dtype) for name, p in module.named_parameters()] for module in modules]
    trees = [[name for name, _ in module.named_modules()] for module in modules]
    if not forms[0] or any(form != forms[0] for form in forms) or any(tree != trees[0] for tree in trees):
        raise ValueError("the experts must have parameters, with the same names, shapes and dtypes in each")
    columns = list(zip(*(module.parameters() for module in modules), strict=True))
    if any(p.is_dist() for column in columns for p in column):
        raise ValueError("the experts must have no mesh yet; place them with the layer, by shard_layer")
    stacks = [_stack(column) for column in columns]
    copies = tuple(_with_parameters(module, stacks) for module in modules)
    return _with_parameters(modules[0], stacks), copies


class Runner:
    """Runs one of the user's experts on its rows, with its slices of the stacks in place of its parameters."""

    def __init__(self, modules: Sequence[Module], shared: Module) -> None:
        self._modules, self._modes = modules, [module.training for module in shared.modules()]
        # Ranks run different experts, so these draw from streams of their own and leave the default one in step.
        self._key = next_key(None)

    def __call__(self, replica: int, expert: int, rows: Tensor, slices: list[Tensor]) -> Any:
        module = _with_parameters(self._modules[expert], slices)
        for part, training in zip(module.modules(), self._modes, strict=True):
            part.training = training
        with branch(self._key, replica, expert):
            return module(rows)


def _stack(column: Sequence[Parameter]) -> Parameter:
    """Lazy, so that a rank creates only its own experts."""
    sources = [Parameter(source) for source in column]

    def values(template: Tensor) -> Tensor:
        box, array = template._tiling.box_of(get_rank()), None
        if box is not None:
            array, within = np.empty(box.shape, template.dtype), box.within(Tiling.of(None, template.shape).box(()))
            for row, source in enumerate(sources[within[0]]):
                array[row] = np.asarray(piece_of(source).array)[within[1:]]
        return from_piece(Piece(array, template._tiling, template.dtype))

    stack = Parameter._lazy(Tiling.of(None, (len(column), *column[0].shape)), column[0].dtype, values)
    return stack.requires_grad_(column[0].requires_grad)


def _with_parameters(module: Module, replacements: Sequence[Tensor]) -> Module:
    """A copy of the tree of modules that has `replacements` in the order of `parameters()`, and shares all else."""
    swapped: dict[int, Any] = {id(part): copy.copy(part) for part in module.modules()}
    copies = list(swapped.values())
    swapped |= dict(zip(map(id, module.parameters()), replacements, strict=True))
    for part in copies:
        attributes: Mapping[str, Any] = vars(part)
        vars(part).update({name: swapped[id(value)] for name, value in attributes.items() if id(value) in swapped})
    return copies[0]
