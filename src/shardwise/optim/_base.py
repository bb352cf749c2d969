"""What all optimizers share: parameter groups, state that follows its parameter, and reducing gradients."""

import copy
import math
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from shardwise._functions.placing import tensor
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.dispatch.autocast import without_autocast
from shardwise.core.errors import describe, naming
from shardwise.core.opdef.registry import ops
from shardwise.core.parallel.agreement import agree_after_step
from shardwise.core.parallel.gathering import gather_parameters
from shardwise.core.parallel.reducer import reduce_gradients
from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of, placeholder
from shardwise.core.tensor.dtypes import HALVES, arithmetic_dtype
from shardwise.core.tensor.parameter import convert, hold_copy
from shardwise.core.tensor.sparse import SelectedRows
from shardwise.core.tensor.state import ParameterNames, StateDict, assign_all, checked_names
from shardwise.dist.layout.tiling import Tiling
from shardwise.optim._names import REMEDY, is_frozen, match_groups, match_parameters, names_in_models

Group = dict[str, Any]
State = dict[str, Tensor]  # of one parameter, as in PyTorch's `optimizer.state[p]`
Params = Iterable[Tensor | tuple[str, Tensor]] | Iterable[Mapping[str, Any]]
Gradient = Tensor | SelectedRows

# By the id of each parameter, which its optimizer keeps alive. The one made last counts.
optimizers: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()
after_step: ContextVar[Any] = ContextVar("after step", default=None)  # how a plan finds the end of a training step


class Update(NamedTuple):
    """The arguments of `Optimizer._update`."""

    parameter: Tensor
    grad: Gradient
    state: State
    group: Group


class Optimizer(ABC):
    """`params` is leaf tensors, or groups: dicts with the key "params" and any options that differ for them.

    A tensor may come as a pair with its name, as from `named_parameters()`; otherwise its module names it.
    A 16-bit parameter is trained through a float32 master copy, which is "master_param" in its state.
    """

    _needs_terms = False  # whether it must see each rank's own term of a gradient

    def __init__(self, params: Params, **defaults: Any) -> None:
        with naming(type(self).__name__):
            given: list[Any] = [params] if isinstance(params, Tensor) else list(params)
            groups = given if given and all(isinstance(group, Mapping) for group in given) else [{"params": given}]
            self._given_names: dict[Tensor, str] = {}
            self.param_groups = [self._checked_group(group, defaults) for group in groups]
            self._parameters: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
            if not self._parameters or len(set(map(id, self._parameters))) < len(self._parameters):
                raise ValueError("it needs at least one parameter, and each only once")
        self._names = self._name_parameters()
        self._trained: set[Tensor] = set()  # stepped or loaded, so that their state outlasts freezing them
        self._state: defaultdict[Tensor, State] = defaultdict(dict)  # tensors hash by identity
        self._situations: dict[Tensor, tuple[Any, ...]] = {}  # what each one's state was last fitted to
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
        with no_grad(), without_autocast():
            self._step([(p, group) for p, group in self._grouped() if p.grad is not None])
        agree_after_step(f"{type(self).__name__}.step", self._parameters)
        self._trained.update(p for p in self._parameters if p.grad is not None)
        if (notify := after_step.get()) is not None:
            notify(self)

    def zero_grad(self) -> None:
        """Set every `.grad` to None."""
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """By position, each parameter's live state under "state" and its names under "params"; and "param_groups".

        A frozen parameter has no state, unless it was trained before.
        """
        states = [
            self._saved_state_of(p, g) if p.requires_grad or p in self._trained else {} for p, g in self._grouped()
        ]
        return StateDict(
            self,
            state={str(position): entry for position, entry in enumerate(states)},
            param_groups={str(number): _options(group) for number, group in enumerate(self.param_groups)},
            params=self._parameter_names(),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict`, as arrays or tensors of any layout. On an error nothing has changed.

        State and options go to the parameters of the same names. One for which there is no state starts afresh.
        """
        with naming(f"{type(self).__name__}.load_state_dict"):
            if not isinstance(state, Mapping) or {*state, "params"} != self.state_dict().keys():
                raise ValueError("the state must come from the same kind of optimizer")
            groups, sources = self._matched(state)
            live = {
                sources[p]: self._saved_state_of(p, group) for group in groups for p in group["params"] if p in sources
            }
            self._load_tensors(flat(live), flat({source: state["state"][source] for source in live}), state)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self._trained = set(sources)
        for parameter in self._parameters:
            if parameter not in sources:
                self._forget(parameter)

    def _tensors_to_fill(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The live tensors that a checkpoint is to fill, at their saved positions; `...` where it is to fill none.

        `state` needs only the names of the saved ones. Its options may call for tensors that had not been made yet.
        """
        groups, sources = self._matched(state)
        live = {sources[p]: self._saved_state_of(p, group) for group in groups for p in group["params"] if p in sources}
        return {source: live.get(source, ...) if entry else {} for source, entry in state["state"].items()}

    def _matched(self, state: Mapping[str, Any]) -> tuple[list[Group], dict[Tensor, str]]:
        """The groups with their saved options, and the position in `state` of each parameter that has any there."""
        entries, options = _numbered(state, "state"), _numbered(state, "param_groups")
        if state.get("params") is None:
            if len(entries) != len(self._parameters):
                raise ValueError(f"the state has {len(entries)} parameter(s) and no names, so it needs as many here")
            sources = {position: position for position in range(len(entries))}
        else:
            own, saved = self._parameter_names(), checked_names(state["params"])
            if len(saved) != len(entries):
                raise ValueError("the state needs an entry under 'state' for each under 'params'; use {} for none")
            sources = match_parameters(own, saved)
            for source in sorted({*range(len(saved))} - {*sources.values()}):
                if entries[source] and not is_frozen(own, saved, source):
                    name = next(iter(saved[source].get("keys") or saved[source]["names"]), source)
                    raise ValueError(
                        f"the state of parameter {name!r} would be lost, since this optimizer has none of that name. "
                        f"If it is not to be trained, freeze it; if it was renamed, {REMEDY}"
                    )
        groups = [dict(group) for group in self.param_groups]
        for number, source in self._saved_groups(state.get("params"), len(options)).items():
            if options[source].keys() != _options(groups[number]).keys():
                raise ValueError("the state must come from the same kind of optimizer")
            groups[number] |= options[source]
            self._check_options(groups[number])
        return groups, {self._parameters[position]: str(i) for position, i in sources.items() if entries[i]}

    def _saved_groups(self, params: Any, count: int) -> dict[int, int]:
        """For each group that has one, its counterpart among the `count` groups of a state with these "params"."""
        groups: dict[int, int] = {}
        if params is not None and max(count, len(self.param_groups)) > 1:
            own, saved = self._parameter_names(), checked_names(params)
            groups = match_groups(own, saved, match_parameters(own, saved))
        if count == len(self.param_groups):  # one that shares no parameter with any goes by its position
            groups = {number: number for number in range(count) if number not in groups.values()} | groups
        if not groups or not {*groups.values()} <= {*range(count)}:
            raise ValueError(f"the state's {count} parameter group(s) are not those of the optimizer; make the same")
        return groups

    def _parameter_names(self) -> ParameterNames:
        return ParameterNames(copy.deepcopy(self._names), self._parameters)

    def _step(self, stepping: list[tuple[Tensor, Group]]) -> None:
        for prefetcher in {p._zero.prefetcher for p in self._parameters if p._zero is not None}:
            prefetcher.restart()
        leaves = [parameter for parameter, _ in stepping]
        # Another optimizer of these parameters may take over, as after a warm-up.
        owners = {self, *(optimizers.get(id(leaf), self) for leaf in leaves)}
        reduce_gradients(leaves, early=not any(owner._needs_terms for owner in owners))
        shards = {}  # under ZeRO stages 1 and 2, the part of a parameter that this rank updates
        masters, updates = {}, []
        for parameter, group in stepping:
            target, zero, state = parameter, parameter._zero, self._state_of(parameter, group)
            if zero is not None and zero.stored is not zero.split:
                target = shards[parameter] = from_piece(piece_of(parameter, zero.split))
            if (master := state.get("master_param")) is not None:
                masters[parameter] = master
                if self._synchronized.get(parameter) != (parameter._version, master._version):
                    # One of them was loaded or assigned. The master only adds digits to the parameter's value.
                    master.assign(ops.where(master.astype(target.dtype) == target, master, target.detach()))
            updates.append(Update(target, parameter.grad, state, group))
        self._update_all(updates)
        if shards:
            gather_parameters(shards)
        self._synchronized |= {parameter: (parameter._version, m._version) for parameter, m in masters.items()}

    def _saved_state_of(self, parameter: Tensor, group: Group) -> State:
        """All that is saved for a parameter."""
        return self._state_of(parameter, group)

    def _load_tensors(self, targets: State, values: dict[str, Any], state: Mapping[str, Any]) -> None:
        assign_all(targets, values)

    def _forget(self, parameter: Tensor) -> None:
        for table in (self._state, self._situations, self._synchronized):
            table.pop(parameter, None)

    def _grouped(self) -> Iterator[tuple[Tensor, Group]]:
        return ((parameter, group) for group in self.param_groups for parameter in group["params"])

    @abstractmethod
    def _check_options(self, group: Group) -> None: ...

    @abstractmethod
    def _initial_state(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        """The name and first value of each tensor of the state. None stands for zeros shaped like the parameter."""

    @abstractmethod
    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None: ...

    def _update_all(self, updates: list[Update]) -> None:
        for update in updates:
            self._update(*update)

    def _checked_group(self, group: Mapping[str, Any], defaults: Group) -> Group:
        if "params" not in group or not group.keys() <= {"params", *defaults}:
            raise ValueError(f"a group needs 'params', and may set {list(defaults)}; got {list(group)}")
        items: Any = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        parameters = []
        for item in items:
            is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
            parameters.append(parameter := item[1] if is_named else item)
            if not isinstance(parameter, Tensor) or not parameter.is_leaf:
                raise TypeError(f"only leaf tensors can be optimized, got {describe(parameter)}")
            if is_named:
                self._given_names[parameter] = item[0]
        checked = {**defaults, **group, "params": parameters}
        self._check_options(checked)
        return checked

    def _name_parameters(self) -> list[dict[str, Any]]:
        """Once, so that the names do not depend on which modules are alive at a save."""
        found, entries = names_in_models(self._parameters), []
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                entries.append({"group": number, **found.get(parameter, {"model": "", "instance": 0, "names": []})})
                if (name := self._given_names.get(parameter)) is not None and name not in entries[-1]["names"]:
                    entries[-1] |= {"model": "", "instance": 0, "names": [name]}
        return entries

    def _state_of(self, parameter: Tensor, group: Group) -> State:
        """The parameter's state, made on first use and brought along if it has since been placed or converted."""
        state, initial = self._state[parameter], self._initial_state(parameter, group)
        if parameter.dtype in HALVES:
            initial["master_param"] = None
        situation = (parameter._spec, parameter._offsets, parameter._zero, *initial)
        if self._situations.get(parameter) == situation:
            return {name: state[name] for name in initial}
        self._situations[parameter] = situation
        tiling = parameter._tiling if parameter._zero is None else parameter._zero.split
        dtype = arithmetic_dtype(parameter.dtype)  # in 16 bits, a mean of squared gradients would underflow
        for name, number in initial.items():
            if name == "master_param" and name not in state:
                state[name] = from_piece(piece_of(parameter, tiling)).astype(dtype)
            elif name not in state:
                blank = placeholder(tiling.with_partial(()), dtype, parameter._lineage, parameter.device)
                state[name] = ops.full_like(blank, 0) if number is None else tensor([number], np.float64)
            value = state[name]
            if number is None and (value._tiling, value.dtype, value.device) != (tiling, dtype, parameter.device):
                convert(value, dtype, parameter.device)
                hold_copy(value, value, tiling)
            elif number is not None and (mesh := parameter.process_mesh) != value.process_mesh:
                hold_copy(value, value, Tiling.of(mesh, value.shape))
        return {name: state[name] for name in initial}


def _options(group: Group) -> Group:
    return {name: value for name, value in group.items() if name != "params"}


def _numbered(state: Mapping[str, Any], key: str) -> list[Any]:
    part = state.get(key)
    entries = [part.get(str(position)) for position in range(len(part))] if isinstance(part, Mapping) else [None]
    if not all(entry is ... or isinstance(entry, Mapping) for entry in entries):
        raise ValueError(f"the state must come from an optimizer, with dicts under {key!r} that count from '0'")
    return entries


def require_within(name: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) < high:
        raise ValueError(f"{name} must be a number, at least {low} and below {high}; got {value!r}")


def flat(nested: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{outer}.{inner}": value for outer, entry in nested.items() for inner, value in entry.items()}


def arguments(state: Mapping[str, Any], group: Group) -> dict[str, Any]:
    return {**state, "learning_rate": float(group["lr"]), "multi_precision": "master_param" in state}


def require_options(group: Group, numbers: str, flags: str = "") -> None:
    for name in numbers.split():
        require_within(name, group[name], 0, math.inf)
    for name in flags.split():
        if not isinstance(group.get(name, False), bool):
            raise ValueError(f"{name} must be True or False, got {group[name]!r}")
