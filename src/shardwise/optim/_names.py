"""Naming an optimizer's parameters, and finding out by those names whose a saved state is."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.parameter import Parameter, live_modules
from shardwise.core.tensor.state import ParameterNames

Entry = dict[str, Any]
Labels = Callable[[Entry], Iterable[Hashable]]

REMEDY = (
    "save and load the parameters in one checkpoint with the optimizer, give the optimizer (name, parameter) pairs, "
    "or delete 'params' from the state to match by position"
)


def names_in_models(parameters: Sequence[Tensor]) -> dict[Tensor, Entry]:
    """The "model", "instance" and "names" of all that the parameters' models hold.

    A model is the outermost module around a parameter. Those of one class are numbered in the order of their making.
    """
    wanted, trees = set(parameters), []
    for age, module in enumerate(list(live_modules.values())):
        members = module._members(Parameter)
        if not wanted.isdisjoint(held := {parameter for _, parameter in members}):
            # Modules that refer back to their parent hold as much as it does, under longer names.
            size = len(held), len(list(module.modules())), -sum(len(name) for name, _ in members)
            trees.append((size, age, type(module).__name__, members))
    found: dict[Tensor, Entry] = {}
    for _, age, model, members in sorted(trees, key=lambda tree: tree[0], reverse=True):
        for name, parameter in [(name, parameter) for name, parameter in members if parameter not in found]:
            found.setdefault(parameter, {"model": model, "instance": age, "names": []})["names"].append(name)
    models = {(entry["model"], entry["instance"]) for entry in found.values()}
    for entry in found.values():
        entry["instance"] = sum(model == entry["model"] and age < entry["instance"] for model, age in models)
    return found


def match_parameters(own: ParameterNames, saved: ParameterNames) -> dict[int, int]:
    """The saved position for each own position that has one."""
    positions = {tensor: position for position, tensor in enumerate(own.tensors)}
    sources = {positions[tensor]: source for source, tensor in enumerate(saved.tensors) if tensor in positions}
    keyed = {source for source in range(len(saved)) if _by_key(saved, source) is not None}
    is_named = all(any(entry["names"] for entry in side) for side in (own, saved))

    def places(side: ParameterNames, chosen: list[int]) -> list[tuple[Any, ...]]:
        return [(i, side[i]["model"], side[i].get("instance")) if is_named else (i,) for i in chosen]

    def pair(own_labels: Labels, saved_labels: Labels, is_last: bool = False) -> None:
        taken = keyed | {*sources.values()}
        theirs = _by_label(saved, saved_labels, taken)
        for label, mine in _by_label(own, own_labels, {*sources}).items():
            # Among parameters of one name only the order can tell, and it is trusted only if none of them has moved.
            if len(mine) == len(theirs[label]) == 1 or places(own, mine) == places(saved, theirs[label]):
                for position, source in zip(mine, theirs[label], strict=True):
                    if position not in sources and source not in taken:
                        sources[position] = source
                        taken.add(source)
            elif theirs[label] and is_last:
                called = f"are named {label!r}" if label else "have no name"
                raise ValueError(
                    f"{len(mine)} of its parameters and {len(theirs[label])} of the saved ones {called}, and they "
                    f"do not come in the same order, so their states cannot be told apart; {REMEDY}"
                )

    if not is_named:
        pair(_no_name, _no_name, is_last=True)
        return sources
    pair(_with_model, _with_model)
    pair(_names, _names, is_last=True)
    if not sources and _is_rewrapped(own, saved):
        pair(_inner_names(own), _inner_names(saved))
    return sources


def match_groups(own: ParameterNames, saved: ParameterNames, sources: dict[int, int]) -> dict[int, int]:
    """The saved group for each own group, as told by the parameters that they share."""
    pairs = {(own[position]["group"], saved[source]["group"]) for position, source in sources.items()}
    groups = dict(sorted(pairs))
    if not len(pairs) == len(groups) == len({*groups.values()}):
        raise ValueError("its parameters are grouped otherwise than the saved ones; make the same groups")
    return groups


def is_frozen(own: ParameterNames, saved: ParameterNames, source: int) -> bool:
    """Whether the parameter at a saved position is a frozen one now, which an optimizer may well leave out."""
    if (tensor := _by_key(saved, source)) is not None:
        return not tensor.requires_grad
    names = {*saved[source]["names"]}
    return any(not p.requires_grad and names.intersection(entry["names"]) for p, entry in _models_of(own).items())


def _by_key(saved: ParameterNames, source: int) -> Tensor | None:
    """The parameter that a checkpoint loads from the saved one's key. The state is that one's, and no other's."""
    tensor, entry = saved.tensors[source], saved[source]
    is_stand_in = entry["names"] and not isinstance(tensor, Parameter)  # a module's state_dict may hand out copies
    return tensor if "keys" in entry and not is_stand_in else None


def _by_label(entries: ParameterNames, labels: Labels, taken: set[int]) -> defaultdict[Hashable, list[int]]:
    positions = defaultdict(list)
    for position, entry in enumerate(entries):
        for label in () if position in taken else labels(entry):
            positions[label].append(position)
    return positions


def _no_name(entry: Entry) -> list[str]:
    return [""]


def _names(entry: Entry) -> list[str]:
    return entry["names"] or [""]


def _with_model(entry: Entry) -> list[tuple[str, str]]:
    return [(entry["model"], name) for name in entry["names"]]


def _inner_names(entries: ParameterNames) -> Labels:
    """Without the modules that are around all of them."""
    levels = zip(*(name.split(".")[:-1] for entry in entries for name in entry["names"]), strict=False)
    depth = len([*itertools.takewhile(lambda level: len({*level}) == 1, levels)])
    return lambda entry: [name.split(".", depth)[-1] for name in entry["names"]]


def _is_rewrapped(own: ParameterNames, saved: ParameterNames) -> bool:
    """Whether these are the saved parameters under another wrapper, such as a pipeline, and not their siblings."""
    known = {name for entry in _models_of(own).values() for name in entry["names"]}
    mine, theirs = (sorted(map(str, _by_label(side, _inner_names(side), set()))) for side in (own, saved))
    return mine == theirs and not any(known.intersection(entry["names"]) for entry in saved)


def _models_of(own: ParameterNames) -> dict[Tensor, Entry]:
    return names_in_models([tensor for tensor in own.tensors if tensor is not None])
