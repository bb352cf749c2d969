"""Adapters in PEFT's files.

Those hold A as [rank, n_in] and B as [n_out, rank]. For E experts A is [E * rank, n_in], an expert's rows together,
but B is [n_out, rank * E], in which the experts take turns.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwise._training.checkpoint.files import Block
from shardwise._training.checkpoint.tensor_file import File, FileTensor
from shardwise.core.errors import naming
from shardwise.dist.layout.tiling import Array
from shardwise.models._config import Settings
from shardwise.models._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StrPath, fetch, read_json
from shardwise.models._lora import Adapted, Target, adapter_of, attach, new_adapter, targets_of
from shardwise.models._model import CausalLM
from shardwise.models._names import Naming, listed
from shardwise.models._saving import Draft, gathered

_UNIMPLEMENTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens"),
)


def save_lora(model: CausalLM, folder: StrPath) -> None:
    """Write the model's adapter as PEFT does, with the name of its base and the source's tokenizer files.

    Every rank calls it. An adapter that is in `folder` already stays whole until the new one replaces it, and other
    files there are kept.
    """
    with naming("save_lora", folder=str(folder)):
        adapter = adapter_of(model)
    names, blocks = {part.target.name for part in adapter.parts}, {}
    for part in adapter.parts:
        *stack, n_in, n_out = part.target.shape
        inner, dtype = math.prod(stack) * part.rank, part.loras[0].A.dtype
        owner, _, leaf = part.target.name.rpartition(".")
        # PEFT wraps the experts once for each of their parameters.
        is_inner = leaf == "gate_up_proj" and f"{owner}.down_proj" in names
        a, b = _keys(owner + ".base_layer" * is_inner if stack else part.target.name)
        blocks[a] = Block((inner, n_in), dtype, partial(_saved_a, part))
        blocks[b] = Block((n_out, inner), dtype, partial(_saved_b, part))
    with Draft("save_lora", folder).open() as draft:
        draft.write_tensors(ADAPTER_WEIGHTS, blocks)
        draft.commit(ADAPTER_CONFIG, _settings(model, adapter.parts), model.folder)


def load_lora(model: CausalLM, source: StrPath, *, revision: str | None = None) -> CausalLM:
    """Freeze `model`, give it the PEFT adapter in a folder or on the hub, and return it. The adapter can be trained on.

    An option that is not implemented, or a tensor that does not fit, is an error that names it and changes nothing.
    """
    folder = fetch(source, revision=revision)
    with naming("load_lora", source=str(source)):
        targets = targets_of(model)
        if missing := [name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if not (folder / name).is_file()]:
            raise FileNotFoundError(f"{str(source)!r} has no {' and no '.join(missing)}; name an adapter")
        settings = _checked(Settings(read_json(folder / ADAPTER_CONFIG)))
        tensors = File(folder / ADAPTER_WEIGHTS).tensors()
        found = [(target, factors) for target in targets if (factors := _taken(tensors, target, settings))]
        if tensors or not found:
            raise ValueError(f"these tensors fit no matrix of the model's layers: {listed(tensors) or 'it has none'}")
        dropout = settings.number("lora_dropout", 0) * all(target.is_linear for target, _ in found)
        attach(model, [_holding(target, factors, dropout) for target, factors in found])
    return model


class _Factors(NamedTuple):
    """A [..., n_in, rank] and B [..., rank, n_out], and what multiplies their product."""

    a: Array
    b: Array
    scale: float


def _keys(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def _saved_a(part: Adapted) -> Array:
    return gathered(part.loras[0].A.detach()).mT


def _saved_b(part: Adapted) -> Array:
    return np.concatenate([gathered(lora.B.detach()) for lora in part.loras], -1).T


def _settings(model: CausalLM, parts: list[Adapted]) -> dict[str, Any]:
    rank, alpha = Counter((part.rank, part.alpha) for part in parts).most_common(1)[0][0]
    names = {part.target.name: part for part in parts}
    linear = {name for name, part in names.items() if part.target.is_linear}
    keys = {
        name: name + ".weight" * (len(part.target.shape) == 2 and name not in linear) for name, part in names.items()
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.source,
        "revision": model.source and model.revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": parts[0].loras[0].dropout,
        "rank_pattern": {re.escape(keys[name]): part.rank for name, part in names.items() if part.rank != rank},
        "alpha_pattern": {re.escape(keys[name]): part.alpha for name, part in names.items() if part.alpha != alpha},
        "target_modules": _shortened(linear, model),
        "target_parameters": sorted(keys[name] for name in names.keys() - linear) or None,
        "fan_in_fan_out": not model._description.family.transposed,
        "bias": "none",
        "inference_mode": True,
    }


def _shortened(modules: set[str], model: CausalLM) -> list[str]:
    """Only the last part of each name, such as q_proj, where that matches nothing else."""
    everything = {Naming.of(model._description.family).name_of(name) for name in model._shapes}
    others = {name.removesuffix(".weight") for name in everything if name.endswith(".weight")} - modules
    taken = {name.rpartition(".")[2] for name in others}
    return sorted({name if (leaf := name.rpartition(".")[2]) in taken else leaf for name in modules})


def _checked(settings: Settings) -> Settings:
    settings.choice("peft_type", "LORA")
    settings.choice("task_type", "CAUSAL_LM", None)
    settings.choice("bias", "none")
    settings.choice("init_lora_weights", True, False, "gaussian", "orthogonal", "eva")  # the others rewrite the base
    for key, value in settings.items():
        if value and (key in _UNIMPLEMENTED or (key.endswith("_config") and key != "runtime_config")):
            raise ValueError(f"{key}={value!r} is not implemented; merge this adapter with PEFT, and open the result")
    return settings


def _taken(tensors: dict[str, FileTensor], target: Target, settings: Settings) -> _Factors | None:
    """The target's adapter, if there is one. Its tensors are removed from `tensors`."""
    *stack, n_in, n_out = target.shape
    if not stack:
        module = next((name for name in (target.name, *target.stored_names) if _keys(name)[0] in tensors), target.name)
        return _pair(tensors, module, module + ".weight" * (not target.is_linear), n_in, n_out, settings)
    owner = target.name.rpartition(".")[0]
    for module in (f"{owner}.base_layer", owner):
        # The key does not say which parameter a lone adapter is for, but its shapes do.
        shapes = [tensors[key].shape for key in _keys(module) if key in tensors]
        if len(shapes) == 2 and (shapes[0][1:], shapes[1][:1]) == ((n_in,), (n_out,)):
            return _pair(tensors, module, target.name, n_in, n_out, settings, *stack)
    return _from_each_expert(tensors, target, settings)


def _pair(
    tensors: dict[str, FileTensor], module: str, name: str, n_in: int, n_out: int, settings: Settings, *stack: int
) -> _Factors | None:
    """`name` is what the patterns in `settings` are matched with."""
    keys = _keys(module)
    if not all(key in tensors for key in keys):
        return None
    rank, alpha = (
        _patterned(settings, "rank_pattern", name, "r"),
        _patterned(settings, "alpha_pattern", name, "lora_alpha"),
    )
    inner = math.prod(stack) * rank
    for key, shape in zip(keys, [(inner, n_in), (n_out, inner)], strict=True):
        if tensors[key].shape != shape or not tensors[key].is_float:
            found = f"{tensors[key].dtype_name} {tensors[key].shape}"
            raise ValueError(f"{key} is {found}, but this model and a rank of {rank} call for floats {shape}")
    a, b = (tensors.pop(key).read() for key in keys)
    scale = alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
    return _Factors(a.reshape(*stack, -1, n_in).mT, b.reshape(n_out, -1, *stack).T, scale)


def _patterned(settings: Settings, table: str, name: str, default_key: str) -> Any:
    patterns: Mapping[str, Any] = settings.get(table) or {}
    matching = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
    own = Settings({default_key: next(matching, settings.get(default_key))})
    return own.size("r", 8) if default_key == "r" else own.number(default_key, 8)


def _from_each_expert(tensors: dict[str, FileTensor], target: Target, settings: Settings) -> _Factors | None:
    """Older files have an adapter for each matrix of each expert.

    To share an A, those of gate and up are put side by side, and each one's B gets zeros for the other's part.
    """
    count, n_in, _ = target.shape
    stacks = []
    for pattern, weight in zip(target.stored_names, target.weights.values(), strict=True):
        modules = [pattern.format(expert=expert) for expert in range(count) if "{expert}" in pattern]
        pairs = [pair for name in modules if (pair := _pair(tensors, name, name, n_in, weight.shape[-1], settings))]
        stacks.append(pairs)
    if not any(stacks):
        return None
    if any(len(pairs) < count or len({pair.a.shape for pair in pairs}) > 1 for pairs in stacks):
        raise ValueError(f"{' and '.join(target.stored_names)} must have an adapter of one rank for every expert")
    a_parts = [np.stack([pair.a for pair in pairs]) for pairs in stacks]
    b_parts = [np.stack([pair.b.astype(np.float32) * pair.scale for pair in pairs]) for pairs in stacks]
    diagonal = [[b * (row == column) for column, b in enumerate(b_parts)] for row in range(len(b_parts))]
    return _Factors(np.concatenate(a_parts, -1), np.block(diagonal), 1.0)


def _holding(target: Target, factors: _Factors, dropout: float) -> Adapted:
    rank = factors.a.shape[-1]
    adapted = new_adapter(target, rank, factors.scale * rank, dropout)
    adapted.loras[0].A.assign(factors.a)
    ends = np.cumsum([lora.B.shape[-1] for lora in adapted.loras])
    for lora, columns in zip(adapted.loras, np.split(factors.b, ends[:-1], -1), strict=True):
        lora.B.assign(columns)
    return adapted
