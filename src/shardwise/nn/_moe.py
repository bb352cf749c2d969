"""The mixture-of-experts layer."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardwise._functions.creation import like, zeros_like
from shardwise._functions.random import uniform
from shardwise.core.errors import describe, naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor, as_tensor, remade_for_backward
from shardwise.core.tensor.dtypes import HALVES, arithmetic_dtype, is_float
from shardwise.nn import functional as F
from shardwise.nn._experts import Experts, Runner, stacked, substituted
from shardwise.nn._layers import Linear, require_sizes
from shardwise.nn._module import Module

_ACTIVATIONS = ("gelu_tanh", "gelu", "relu", "swiglu")
_CHOICES_OF_GATE = {"topk": None, "switch": 1, "gshard": 2}


class MoEStats(NamedTuple):
    """Replicated tensors that describe one call, over the global batch without its padding.

    Attributes:
        balance_loss: 1 when routing is even. Add a small multiple of it to the loss.
        tokens_per_expert: The number of choices that each expert served.
        dropped: The number of choices that none served.
        z_loss: The mean of `logsumexp(logits) ** 2`. A small multiple of it keeps the gate's logits small.
    """

    balance_loss: Tensor
    tokens_per_expert: Tensor
    dropped: Tensor
    z_loss: Tensor


class _Decision(NamedTuple):
    weights: Tensor  # [..., k]
    choices: Tensor
    logits: Tensor | None = None  # [..., experts], if the gate gives them
    probabilities: Tensor | None = None


class MoE(Module):
    """Sends each token to its `top_k` likeliest experts, by default 2, and maps [..., width] to `(y, stats)`.

    Placing `experts.*` with `Shard(0)` is expert parallelism, for any number of experts and ranks.

    Args:
        gate: "topk"; "switch", top 1 with logits scaled by up to `jitter` either way in training; "gshard", top 2
            with weak second choices dropped at random in training; or a Module that maps tokens to logits, or to
            `(weights, choices)`.
        capacity_factor: Each of E experts serves its first `ceil(capacity_factor * top_k * tokens / E)` choices. With
            None, it serves all.
        activation: "gelu_tanh", "gelu", "relu" or "swiglu".
        experts: E like Modules from [rows, width] to [rows, width], in place of the MLPs of size `hidden`. The layer
            trains stacked copies of their parameters.
        dtype: That of the experts' parameters and the built-in gate's. With 16-bit tokens, routing is in float32.
    """

    gate: Any
    experts: Any
    _own_experts: tuple[Module, ...]

    def __init__(
        self,
        width: int,
        hidden: int,
        num_experts: int,
        top_k: int | None = None,
        gate: str | Module = "topk",
        capacity_factor: float | None = None,
        activation: str = "gelu_tanh",
        *,
        experts: Iterable[Module] | None = None,
        jitter: float = 0.1,
        dtype: DTypeLike | None = None,
    ) -> None:
        fixed = _CHOICES_OF_GATE.get(gate) if isinstance(gate, str) else None
        top_k = (fixed or 2) if top_k is None else top_k
        require_sizes(self, width=width, hidden=hidden, num_experts=num_experts, top_k=top_k)
        modules = list(experts) if isinstance(experts, Iterable) else []
        self.top_k, self.capacity_factor, self.activation, self.jitter = top_k, capacity_factor, activation, jitter
        self._width, self._count, self._rule = width, num_experts, "topk" if isinstance(gate, Module) else gate
        with naming("MoE", num_experts=num_experts, top_k=top_k, capacity_factor=capacity_factor):
            if not isinstance(self._rule, str) or self._rule not in _CHOICES_OF_GATE:
                raise ValueError(f"gate must be one of {tuple(_CHOICES_OF_GATE)}, or a Module; got {describe(gate)}")
            if top_k > num_experts:
                raise ValueError("top_k is more than num_experts; lower it")
            if fixed not in (None, top_k):
                raise ValueError(f"the {gate} gate makes {fixed} choice(s); leave top_k out")
            if activation not in _ACTIVATIONS:
                raise ValueError(f"activation must be one of {_ACTIVATIONS}, got {activation!r}")
            if not isinstance(jitter, Real) or not 0 <= float(jitter) < 1:
                raise ValueError(f"jitter must be at least 0 and below 1, got {jitter!r}")
            if experts is not None and len(modules) != num_experts:
                raise ValueError("experts must be a list of num_experts Modules")
            _checked_factor(capacity_factor)
            self.gate = gate if isinstance(gate, Module) else Linear(width, num_experts, bias=False)
            self.experts = stacked(modules) if modules else Experts(width, hidden, num_experts, activation == "swiglu")
            self._own_experts = tuple(modules)
            if dtype is not None:
                for part in [self.experts] if isinstance(gate, Module) else [self.experts, self.gate]:
                    part.to(dtype=dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, MoEStats]:
        """`mask` [...] is False or 0 for padding, which gives zeros, takes no capacity and counts in no statistic."""
        with naming("MoE", x=x, mask=mask):
            x = as_tensor(x, device=next(self.experts.parameters()).device) if not isinstance(x, Tensor) else x
            if x.shape[-1:] != (self._width,):
                raise ValueError(f"x must be [..., {self._width}]")
            if mask is not None and (
                is_float((mask := as_tensor(mask, device=x.device)).dtype) or mask.shape != x.shape[:-1]
            ):
                raise ValueError("mask must be booleans or integers, shaped like x without its last dimension")
            if x.ndim > 1:
                return self._mix(x, None if mask is None else mask[..., None] != 0)
            y, stats = self._mix(x[None], None if mask is None else mask[None, None] != 0)
            return y[0], stats

    def _mix(self, x: Tensor, real: Tensor | None) -> tuple[Tensor, MoEStats]:
        def unpadded(values: Tensor, fill: int = 0) -> Tensor:
            return values if real is None else ops.where(real, values, fill)

        x = unpadded(x)  # padding may hold anything, NaN too
        weights, choices, logits, probabilities = self._decide(x)
        spared = None
        if self._rule == "gshard" and self.training:
            spared = ops.random_routing(_draws(choices[..., 0], x), weights.detach(), choices) >= 0
        counted, own = None if real is None else real.sum(), self._own_experts
        y, demand, served = ops._mix_experts(
            x,
            unpadded(choices, -1),
            weights,
            list(self.experts.parameters()) if own else self.experts.stacks(),
            Runner(own, self.experts) if own else self.activation,
            _checked_factor(self.capacity_factor),
            counted,
            spared,
        )

        # The means of an empty batch are 0.
        dtype = arithmetic_dtype(x.dtype)
        tokens = max(x.size // self._width, 1) if counted is None else ops.maximum(counted, 1).astype(dtype)
        shares = demand.astype(dtype) * (self._count / choices.shape[-1] / tokens / tokens)
        if logits is None or probabilities is None:
            balance_loss = unpadded(weights * shares[choices]).sum()
            z_loss = zeros_like(balance_loss)
        else:
            balance_loss = (unpadded(probabilities) * shares).sum()
            z_loss = unpadded(logits.logsumexp(-1, keepdims=True)).square().sum() / tokens
        return y, MoEStats(balance_loss, served, (demand - served).sum(), z_loss)

    def _decide(self, x: Tensor) -> _Decision:
        logits, dtype = self._gate_output(x), arithmetic_dtype(x.dtype)
        if isinstance(logits, tuple) and len(logits) == 2:
            weights, choices = (as_tensor(part, device=x.device) for part in logits)
            fits = weights.shape == choices.shape and choices.shape[:-1] == x.shape[:-1] and choices.shape[-1] > 0
            if not fits or choices.dtype.kind not in "iu":
                raise ValueError(
                    f"the gate must return weights and integer choices, each [..., k]; got {describe(logits)}"
                )
            return _Decision(ops.where(choices >= 0, weights.astype(dtype), 0), choices.astype(np.int64))
        if not isinstance(logits, Tensor) or logits.shape != (*x.shape[:-1], self._count):
            raise ValueError(
                f"the gate must return logits [..., {self._count}], or (weights, choices); got {describe(logits)}"
            )
        scores = logits = logits if logits.dtype == dtype else logits.astype(dtype)
        if self._rule == "switch" and self.training and self.jitter:
            scores = logits * (1 + (2 * _draws(logits, x) - 1) * float(self.jitter))
        probabilities = F.softmax(scores)
        weights, choices = probabilities.topk(self.top_k)
        if self.top_k > 1:
            weights = F.softmax(ops.take_along_axis(scores, choices))  # the same, scaled to sum to 1
        return _Decision(weights, choices, logits, probabilities)

    def _gate_output(self, x: Tensor) -> Any:
        """In 16 bits close logits would round to a tie, so the gate gets float32 copies of its input and parameters.

        A user's own class may hold other 16-bit tensors, so its dtypes are left to it.
        """
        if x.dtype not in HALVES or any(not type(m).__module__.startswith("shardwise.") for m in self.gate.modules()):
            return self.gate(x)
        with substituted(self.gate, {p: _widened(p) for p in self.gate.parameters() if p.dtype in HALVES}):
            return self.gate(remade_for_backward(_widened, x))


def _widened(x: Tensor) -> Tensor:
    return x.astype(np.float32)


def _draws(shaped: Tensor, x: Tensor) -> Tensor:
    return uniform()(like(shaped, arithmetic_dtype(x.dtype)))


def _checked_factor(factor: Any) -> float | None:
    if factor is not None and (not isinstance(factor, Real) or not 0 < float(factor) < math.inf):
        raise ValueError("capacity_factor must be a positive number, or None to drop nothing")
    return None if factor is None else float(factor)
