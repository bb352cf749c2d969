"""Low-rank adapters: a frozen matrix W acts as W + A B alpha / rank, and only A and B are trained."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardwise import nn
from shardwise._functions.creation import filled
from shardwise._parallel.shard_layer import shard_layer
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.errors import naming
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import arithmetic_dtype, as_dtype, is_float
from shardwise.core.tensor.parameter import convert, declared_tiling
from shardwise.dist.layout.placements import Placement, Replicate, Shard
from shardwise.models._decoder import scaled
from shardwise.models._model import CausalLM
from shardwise.models._names import Naming
from shardwise.nn import functional as F
from shardwise.nn._layers import for_inputs, parameter

Product = Callable[[Tensor, Tensor], Tensor]


class LoRA(nn.Module):
    """What is added to the product with one matrix, or with a stack of them. Backward keeps only x and x A."""

    def __init__(self, a: nn.Parameter, b: nn.Parameter, scale: float, dropout: float) -> None:
        self.A, self.B, self.scale, self.dropout = a, b, scale, dropout

    def forward(self, x: Tensor, product: Product = F.linear) -> Tensor:
        x = F.dropout(x, self.dropout) if self.dropout and self.training else x
        return product(scaled(product(x, self.A), self.scale), self.B)

    def added_to(self, weight: Tensor, expert: int | None = None) -> Tensor:
        """The adapted matrix or stack, or one expert's slice of it, in the adapter's dtype."""
        w, a, b = (x if expert is None else x[expert : expert + 1] for x in (weight, self.A, self.B))
        return w.astype(a.dtype) + scaled(a, self.scale) @ b


class AdaptedLinear(nn.Module):
    """A `Linear` and its adapter. The weight and the bias keep their names."""

    def __init__(self, linear: nn.Linear, lora: LoRA) -> None:
        self.weight, self.bias, self.lora = linear.weight, linear.bias, lora

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + self.lora(x)


class ExpertAdapters(nn.ModuleDict):
    """The `adapter` of a layer's experts, with a `LoRA` under any of "gate", "up" and "down"."""

    def forward(self, name: str, rows: Tensor, product: Product) -> Tensor | None:
        return self[name](rows, product) if name in self else None


class Target(NamedTuple):
    """One matrix or stack as transformers holds it, which may be several of the decoder's side by side."""

    name: str  # in transformers' memory
    stored_names: tuple[str, ...]  # of each weight in the model's files, with "{expert}" for an expert's number
    weights: dict[str, Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        """[n_in, n_out], or [experts, n_in, n_out]."""
        shapes = [weight.shape for weight in self.weights.values()]
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    @property
    def is_linear(self) -> bool:
        """Whether transformers has a Linear for it. For routers and experts it has bare parameters."""
        return len(self.shape) == 2 and not next(iter(self.weights)).endswith("mlp.gate.weight")


class Adapted(NamedTuple):
    target: Target
    alpha: float
    loras: list[LoRA]  # one for each of the target's weights, which share their A

    @property
    def rank(self) -> int:
        return self.loras[0].A.shape[-1]


class Adapter(NamedTuple):
    """All that a model remembers of its adapter."""

    parts: list[Adapted]
    replaced: dict[str, nn.Module]  # the Linear layers, by name
    frozen: list[nn.Parameter]

    @property
    def loras(self) -> dict[str, LoRA]:
        """By the name of the weight that each adapts."""
        return {name: lora for part in self.parts for name, lora in zip(part.target.weights, part.loras, strict=True)}


def add_lora(
    model: CausalLM,
    rank: int = 16,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    *,
    dropout: float = 0.0,
) -> CausalLM:
    """Freeze `model`, give it a float32 adapter that changes nothing until it is trained, and return it.

    Args:
        model: What `from_pretrained` or `from_config` made. Each adapter is placed as its matrix is.
        rank: The inner size of each adapter.
        alpha: The adapter's output is multiplied by `alpha / rank`. By default it is twice the rank.
        targets: The ends of the source's module names, such as `"q_proj"` or `"layers.0.mlp.down_proj"`. `"experts"`
            stands for all the routed experts' matrices. By default they are all of attention's projections.
        dropout: The probability of dropping each of the adapters' inputs in training. PEFT has none for experts.
    """
    with naming("add_lora", rank=rank, alpha=alpha, targets=targets):
        candidates = targets_of(model)
        if not isinstance(rank, Integral) or rank < 1:
            raise ValueError("rank must be a positive integer")
        alpha = 2 * rank if alpha is None else alpha
        if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
            raise ValueError("alpha must be a positive number")
        chosen = _chosen(candidates, targets)
        if not isinstance(dropout, Real) or not 0 <= float(dropout) < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout!r}")
        if dropout and not all(target.is_linear for target in chosen):
            raise ValueError("PEFT has no dropout for the adapters of experts and routers; leave it at 0")
        attach(model, [new_adapter(target, int(rank), float(alpha), float(dropout)) for target in chosen])
    return model


@no_grad()
def merge_lora(model: CausalLM, *, dtype: DTypeLike | None = None) -> CausalLM:
    """Add the adapter into the weights, remove it, unfreeze what it froze, and return `model`.

    Adapted matrices of 16 bits become float32, since rounding them would lose much of a small update. To round them
    all the same, name their `dtype`. The other weights stay as they are.
    """
    with naming("merge_lora", dtype=dtype):
        adapter = adapter_of(model)
        if dtype is not None and not is_float(as_dtype(dtype)):
            raise TypeError("dtype must be a float dtype")
    for target, _, loras in adapter.parts:
        for (name, weight), lora in zip(target.weights.items(), loras, strict=True):
            merged = lora.added_to(weight)
            convert(weight, merged.dtype if dtype is None else as_dtype(dtype), weight.device)
            weight.assign(merged)
            owner = name.rpartition(".")[0]
            if weight.ndim == 2:
                _replace(model, owner, adapter.replaced[owner].train(model.training))
            else:
                _replace(model, f"{owner}.adapter", None)
    for weight in adapter.frozen:
        weight.requires_grad = True
    model._adapter = model.source = None  # the source has other weights now, and is no base for a later adapter
    return model


def adapter_of(model: CausalLM) -> Adapter:
    _require_model(model)
    if model._adapter is None:
        raise ValueError("the model has no adapter; call add_lora or load_lora first")
    return model._adapter


def targets_of(model: CausalLM) -> list[Target]:
    """All that can be adapted in a model that has no adapter."""
    _require_model(model)
    if model._adapter is not None:
        raise ValueError("the model has an adapter already; call merge_lora first, or open the model again")
    family = model._description.family
    matrices = {name: x for name, x in model.state_dict().items() if x.ndim > 1 and name.startswith("layers.")}
    return [
        Target(
            name.removesuffix(".weight"),
            tuple(Naming.of(family).name_of(part).removesuffix(".weight") for part in stored.parts),
            stored.parts,
        )
        for name, stored in Naming.of(family, fused=True).stored(matrices).items()
    ]


def new_adapter(target: Target, rank: int, alpha: float, dropout: float) -> Adapted:
    *stack, n_in, _ = target.shape
    first = next(iter(target.weights.values()))
    dtype = np.promote_types(arithmetic_dtype(first.dtype), np.float32)
    a = parameter((*stack, n_in, rank), for_inputs(n_in), dtype)
    loras = []
    for weight in target.weights.values():
        lora = LoRA(a, parameter((*stack, rank, weight.shape[-1]), filled(0), dtype), alpha / rank, dropout)
        if weight.process_mesh is not None:
            placements = {"A": _without(first, first.ndim - 1), "B": _without(weight, weight.ndim - 2)}
            shard_layer(lora, weight.process_mesh, placements)
        loras.append(lora.to(weight.device))
    return Adapted(target, alpha, loras)


def attach(model: CausalLM, parts: list[Adapted]) -> None:
    adapter = Adapter(parts, {}, [weight for weight in model.parameters() if weight.requires_grad])
    model.requires_grad_(False)
    model.zero_grad()
    for target, _, loras in parts:
        for name, lora in zip(target.weights, loras, strict=True):
            path, _, attribute = name.rpartition(".")
            owner = model.get_submodule(path)
            if isinstance(owner, nn.Linear):
                adapter.replaced[path] = owner
                _replace(model, path, AdaptedLinear(owner, lora).train(model.training))
            else:
                adapters = vars(owner).get("adapter") or ExpertAdapters()
                adapters[attribute.removesuffix("_weight")] = lora
                _replace(model, f"{path}.adapter", adapters.train(model.training))
    model._adapter = adapter


def _chosen(candidates: list[Target], wanted: str | Sequence[str] | None) -> list[Target]:
    if wanted is None:
        return [target for target in candidates if ".self_attn." in next(iter(target.weights))]
    ends = [wanted] if isinstance(wanted, str) else list(wanted) if isinstance(wanted, Iterable) else []
    if not ends or not all(isinstance(end, str) for end in ends):
        raise TypeError("targets must be a list of module names")
    chosen, used = [], set[str]()
    for target in candidates:
        stored = [name.replace(".{expert}", "") for name in target.stored_names]
        whole = [target.name, *[target.name.rpartition(".")[0]] * (len(target.shape) == 3)]
        hits = [{end for end in ends for name in (own, *whole) if f".{name}".endswith(f".{end}")} for own in stored]
        if all(hits):
            chosen.append(target)
            used.update(*hits)
        elif any(hits):
            names = " and ".join(name.rpartition(".")[2] for name in stored)
            raise ValueError(f"the experts' {names} share one adapter in PEFT; name both of them, or neither")
    if unused := [end for end in ends if end not in used]:
        known = dict.fromkeys(name.rpartition(".")[2] for target in candidates for name in target.stored_names)
        raise ValueError(f"no matrix of a layer is named {unused[0]!r}; the names are {', '.join(known)}")
    return chosen


def _without(weight: Tensor, dim: int) -> list[Placement]:
    """The placements of `weight`, but with `dim` whole."""
    return [Replicate() if p == Shard(dim) else p for p in declared_tiling(weight).layout.placements or ()]


def _replace(model: nn.Module, path: str, module: nn.Module | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def _require_model(model: object) -> None:
    if not isinstance(model, CausalLM):
        raise TypeError(f"model must come from from_pretrained or from_config, got {type(model).__name__}")
