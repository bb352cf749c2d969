"""What all optimizers share: parameter groups, state that follows its parameter, and reducing gradients."""

import math
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np

from shardwise._agreement import agree_after_step
from shardwise._placing import tensor
from shardwise.core._tensor import Tensor, from_piece, piece_of, placeholder
from shardwise.core.buckets import gather_parameters, reduce_gradients
from shardwise.core.dtypes import HALVES, arithmetic_dtype
from shardwise.core.errors import describe, naming
from shardwise.core.grad_mode import no_grad
from shardwise.core.parameter import convert, hold_copy
from shardwise.core.registry import ops
from shardwise.core.sparse import SelectedRows
from shardwise.core.state import assign_all
from shardwise.dist.layout import Tiling

Group = dict[str, Any]
Slots = dict[str, Tensor]
Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
Gradient = Tensor | SelectedRows

# By the id of each parameter, which its optimizer keeps alive. The one made last counts.
optimizers: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()
after_step: ContextVar[Any] = ContextVar("after step", default=None)  # how a plan finds the end of a training step


class Optimizer(ABC):
    """`params` is leaf tensors, or groups: dicts with the key "params" and any options that differ for them.

    A 16-bit parameter is trained through a float32 master copy, which is the slot "master_param".
    """

    _needs_terms = False  # whether it must see each rank's own term of a gradient

    def __init__(self, params: Params, **defaults: Any) -> None:
        with naming(type(self).__name__):
            given: list[Any] = [params] if isinstance(params, Tensor) else list(params)
            groups = given if given and all(isinstance(group, Mapping) for group in given) else [{"params": given}]
            self.param_groups = [self._checked_group(group, defaults) for group in groups]
            self._parameters: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
            if not self._parameters or len(set(map(id, self._parameters))) < len(self._parameters):
                raise ValueError("it needs at least one parameter, and each only once")
        self._slots: defaultdict[Tensor, Slots] = defaultdict(dict)  # tensors hash by identity
        self._situations: dict[Tensor, tuple[Any, ...]] = {}  # what each one's slots were last fitted to
        self._synchronized: dict[Tensor, tuple[int, int]] = {}  # versions of a parameter and its master after a step
        optimizers.update(dict.fromkeys(map(id, self._parameters), self))

    @property
    def lr(self) -> float:
        """The learning rate of the first group. Setting it sets that of every group."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        with naming(f"{type(self).__name__}.lr"):
            require_within("lr", value, 0, math.inf)
        for group in self.param_groups:
            group["lr"] = value

    def step(self) -> None:
        """Update each parameter that has a gradient. Communicates, to reduce the gradients that are still Partial."""
        with naming(f"{type(self).__name__}.step"):
            for group in self.param_groups:
                self._check_options(group)
            for parameter in self._parameters:
                if parameter.grad is None and getattr(parameter, "_superseded", False):
                    raise ValueError(
                        f"its parameter {parameter._spec} has been replaced in the model by a placed copy; "
                        f"use shard_layer(), which keeps parameters, or make the optimizer afterwards"
                    )
        with no_grad():
            self._step([(p, group) for p, group in self._grouped() if p.grad is not None])
        agree_after_step(f"{type(self).__name__}.step", self._parameters)
        if (notify := after_step.get()) is not None:
            notify(self)

    def zero_grad(self) -> None:
        """Set every `.grad` to None."""
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Under "state", each parameter's live slots by its position; under "param_groups", each group's options."""
        slots = [self._slots_of(parameter, group) for parameter, group in self._grouped()]
        options = [{name: value for name, value in group.items() if name != "params"} for group in self.param_groups]
        return {
            "state": {str(position): dict(entry) for position, entry in enumerate(slots)},
            "param_groups": {str(position): entry for position, entry in enumerate(options)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict`, as arrays or tensors of any layout. On an error nothing has changed."""
        with naming(f"{type(self).__name__}.load_state_dict"):
            own = self.state_dict()
            if state.keys() != own.keys() or flat(state["param_groups"]).keys() != flat(own["param_groups"]).keys():
                raise ValueError("the state must come from the same kind of optimizer, with the same groups")
            groups = [group | state["param_groups"][str(i)] for i, group in enumerate(self.param_groups)]
            for group in groups:
                self._check_options(group)
            # Options decide which slots exist, so new ones may bring slots that this optimizer has not made yet.
            pairs = [(parameter, group) for group in groups for parameter in group["params"]]
            slots = {str(i): self._slots_of(*pair) for i, pair in enumerate(pairs)}
            self._load_slots(slots, state)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)

    def _step(self, stepping: list[tuple[Tensor, Group]]) -> None:
        reduce_gradients([parameter for parameter, _ in stepping])
        shards = {}  # under ZeRO stages 1 and 2, the part of a parameter that this rank updates
        masters = {}
        for parameter, group in stepping:
            target, sharding, slots = parameter, parameter._sharding, self._slots_of(parameter, group)
            if sharding is not None and sharding.stored is not sharding.split:
                target = shards[parameter] = from_piece(piece_of(parameter, sharding.split))
            if (master := slots.get("master_param")) is not None:
                masters[parameter] = master
                if self._synchronized.get(parameter) != (parameter._version, master._version):
                    # One of them was loaded or assigned. The master only adds digits to the parameter's value.
                    master.assign(ops.where(master.astype(target.dtype) == target, master, target.detach()))
            self._update(target, parameter.grad, slots, group)
        if shards:
            gather_parameters(shards)
        self._synchronized |= {parameter: (parameter._version, m._version) for parameter, m in masters.items()}

    def _load_slots(self, slots: dict[str, Slots], state: Mapping[str, Any]) -> None:
        assign_all(flat(slots), flat(state["state"]))

    def _grouped(self) -> Iterator[tuple[Tensor, Group]]:
        return ((parameter, group) for group in self.param_groups for parameter in group["params"])

    @abstractmethod
    def _check_options(self, group: Group) -> None: ...

    @abstractmethod
    def _initial_slots(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        """Each slot's name, with the number that it starts at; None stands for zeros shaped like the parameter."""

    @abstractmethod
    def _update(self, parameter: Tensor, grad: Gradient, slots: Slots, group: Group) -> None: ...

    def _checked_group(self, group: Mapping[str, Any], defaults: Group) -> Group:
        if "params" not in group or not group.keys() <= {"params", *defaults}:
            raise ValueError(f"a group needs 'params', and may set {list(defaults)}; got {list(group)}")
        parameters = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        for parameter in parameters:
            if not isinstance(parameter, Tensor) or not parameter.is_leaf:
                raise TypeError(f"only leaf tensors can be optimized, got {describe(parameter)}")
        checked = {**defaults, **group, "params": parameters}
        self._check_options(checked)
        return checked

    def _slots_of(self, parameter: Tensor, group: Group) -> Slots:
        """The parameter's state, made on first use and brought along if it has since been placed or converted."""
        slots, initial = self._slots[parameter], self._initial_slots(parameter, group)
        if parameter.dtype in HALVES:
            initial["master_param"] = None
        situation = (parameter._spec, parameter._cuts, parameter._sharding, *initial)
        if self._situations.get(parameter) == situation:
            return {name: slots[name] for name in initial}
        self._situations[parameter] = situation
        tiling = parameter._tiling if parameter._sharding is None else parameter._sharding.split
        dtype = arithmetic_dtype(parameter.dtype)  # in 16 bits, a mean of squared gradients would underflow
        for name, number in initial.items():
            if name == "master_param" and name not in slots:
                slots[name] = from_piece(piece_of(parameter, tiling)).astype(dtype)
            elif name not in slots:
                blank = placeholder(tiling.with_partial(()), dtype, parameter._lineage, parameter.device)
                slots[name] = ops.full_like(blank, 0) if number is None else tensor([number], np.float64)
            slot = slots[name]
            if number is None and (slot._tiling, slot.dtype, slot.device) != (tiling, dtype, parameter.device):
                convert(slot, dtype, parameter.device)
                hold_copy(slot, slot, tiling)
            elif number is not None and (mesh := parameter.process_mesh) != slot.process_mesh:
                hold_copy(slot, slot, Tiling.of(mesh, slot.shape))
        return {name: slots[name] for name in initial}


def require_within(name: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) < high:
        raise ValueError(f"{name} must be a number, at least {low} and below {high}; got {value!r}")


def flat(nested: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{outer}.{inner}": value for outer, entry in nested.items() for inner, value in entry.items()}


def arguments(slots: Slots, group: Group) -> dict[str, Any]:
    return {**slots, "learning_rate": float(group["lr"]), "multi_precision": "master_param" in slots}


def require_options(group: Group, numbers: str, flags: str = "") -> None:
    for name in numbers.split():
        require_within(name, group[name], 0, math.inf)
    for name in flags.split():
        if not isinstance(group.get(name, False), bool):
            raise ValueError(f"{name} must be True or False, got {group[name]!r}")
