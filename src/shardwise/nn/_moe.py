"""The mixture-of-experts layer."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import DTypeLike

from shardwise._functions.creation import like, zeros, zeros_like
from shardwise._functions.random import uniform
from shardwise.core.autograd.grad_mode import is_grad_enabled
from shardwise.core.dispatch.autocast import without_autocast
from shardwise.core.errors import describe, naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor, as_tensor, remade_for_backward
from shardwise.core.tensor.dtypes import HALVES, arithmetic_dtype, is_float
from shardwise.nn._experts import Experts, Runner, stacked, substituted
from shardwise.nn._layers import Linear, require_sizes
from shardwise.nn._module import Module
from shardwise.nn._routing import Routing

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
    noisy: Tensor | None = None  # the logits that made the choices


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
            Float32 tokens may be given to a 16-bit layer, and the arithmetic is then float32.
        bias: Whether the built-in experts have biases. Without them, backward keeps less.
        score: "softmax" or "sigmoid", which turns the logits into the experts' scores.
        normalize: Whether a token's weights are scaled to sum to 1. By default they are if `top_k` is more than 1.
        scale: What the weights are then multiplied by.
        groups: The number of equal groups of neighbouring experts. A group scores the sum of its best two experts.
        top_groups: A token chooses only within this many of its best groups. By default it may use all.
        shared: A Module that every token passes through, and whose output is added.
        shared_gate: Whether to multiply that output by `sigmoid(x @ shared_gate.weight)`.
        input_jitter: In training, each element of the input is scaled by up to this much either way.
        balance_rate: If given, the float32 buffer `balance_bias` is added to the scores to choose the experts, but not
            to weight them. Each training call moves it by this much towards an even load; with 0 it is constant.
    """

    gate: Any
    experts: Any
    balance_bias: Tensor | None
    _own_experts: tuple[Module, ...]
    _fixed_dtypes = ("balance_bias",)  # 16 bits would round its steps away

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
        bias: bool = True,
        score: str = "softmax",
        normalize: bool | None = None,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int | None = None,
        shared: Module | None = None,
        shared_gate: bool = False,
        input_jitter: float = 0.0,
        balance_rate: float | None = None,
    ) -> None:
        fixed = _CHOICES_OF_GATE.get(gate) if isinstance(gate, str) else None
        top_k = (fixed or 2) if top_k is None else top_k
        require_sizes(self, width=width, hidden=hidden, num_experts=num_experts, top_k=top_k, groups=groups)
        modules = list(experts) if isinstance(experts, Iterable) else []
        self.top_k, self.capacity_factor, self.activation, self.jitter = top_k, capacity_factor, activation, jitter
        self.input_jitter, self.balance_rate = input_jitter, balance_rate
        self._routing = Routing(score, normalize, scale, groups, groups if top_groups is None else top_groups)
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
            for name, value in (
                ("jitter", jitter),
                ("input_jitter", input_jitter),
                ("balance_rate", balance_rate or 0),
            ):
                if not isinstance(value, Real) or not 0 <= float(value) < 1:
                    raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}")
            if not isinstance(shared, Module | None):
                raise ValueError(f"shared must be a Module from [..., width] to the same shape; got {describe(shared)}")
            if not isinstance(shared_gate, bool) or (shared_gate and shared is None):
                raise ValueError("shared_gate must be True or False, and True only with a Module as shared")
            self._routing.check(num_experts, top_k)
            if experts is not None and len(modules) != num_experts:
                raise ValueError("experts must be a list of num_experts Modules")
            _checked_factor(capacity_factor)
            self.gate = gate if isinstance(gate, Module) else Linear(width, num_experts, bias=False)
            gated = activation == "swiglu"
            self.experts = stacked(modules) if modules else Experts(width, hidden, num_experts, gated, bias)
            self._own_experts = tuple(modules)
            self.shared, self.shared_gate = shared, Linear(width, 1, bias=False, dtype=dtype) if shared_gate else None
            self.register_buffer("balance_bias", None if balance_rate is None else zeros(num_experts, dtype=np.float32))
            if dtype is not None:
                for part in [self.experts] if isinstance(gate, Module) else [self.experts, self.gate]:
                    part.to(dtype=dtype)

    @overload
    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, stats: Literal[True] = True
    ) -> tuple[Tensor, MoEStats]: ...

    @overload
    def forward(self, x: Tensor, mask: Tensor | None = None, *, stats: bool) -> tuple[Tensor, MoEStats | None]: ...

    def forward(self, x: Tensor, mask: Tensor | None = None, *, stats: bool = True) -> tuple[Tensor, MoEStats | None]:
        """`mask` [...] is False or 0 for padding, which gives zeros, takes no capacity and counts in no statistic.

        With `stats=False` the statistics are not computed, and None comes in their place.
        """
        with naming("MoE", x=x, mask=mask):
            x = as_tensor(x, device=next(self.experts.parameters()).device) if not isinstance(x, Tensor) else x
            if x.shape[-1:] != (self._width,):
                raise ValueError(f"x must be [..., {self._width}]")
            if mask is not None and (
                is_float((mask := as_tensor(mask, device=x.device)).dtype) or mask.shape != x.shape[:-1]
            ):
                raise ValueError("mask must be booleans or integers, shaped like x without its last dimension")
            if x.ndim > 1:
                return self._mix(x, None if mask is None else mask[..., None] != 0, stats)
            y, figures = self._mix(x[None], None if mask is None else mask[None, None] != 0, stats)
            return y[0], figures

    def _mix(self, x: Tensor, real: Tensor | None, stats: bool) -> tuple[Tensor, MoEStats | None]:
        x = _unpadded(x, real)  # padding may hold anything, NaN too
        if self.training and self.input_jitter:
            x = _jittered(x, self.input_jitter)
        with without_autocast():
            decision, spared, own = self._decide(x), None, self._own_experts
        weights, choices = decision.weights, decision.choices
        if self._rule == "gshard" and self.training:
            spared = ops.random_routing(_draws(choices[..., 0], x), weights.detach(), choices) >= 0
        counted = real.sum() if real is not None and (stats or self.capacity_factor is not None) else None
        experts = Runner(own, self.experts) if own else self.activation
        mix = without_autocast()(ops._mix_experts) if own else ops._mix_experts  # the runner casts within each expert
        y, demand, served = mix(
            x,
            _unpadded(choices, real, -1),
            weights if self._routing.scale == 1 else weights * float(self._routing.scale),
            *((list(self.experts.parameters()), None) if own else self.experts.stacks()),
            experts,
            _checked_factor(self.capacity_factor),
            counted,
            spared,
            None if own else self.experts.adapter,
            stats or is_grad_enabled(),
        )
        if self.shared is not None:  # before `y` is reduced, so that two partial sums share one all-reduce
            y = y + _unpadded(self._shared_output(self.shared, x), real)
        if y._spec.layout.partial:
            y = y._resharded(y._tiling.with_partial(()))
        if self.balance_bias is not None and self.balance_rate and self.training and is_grad_enabled():
            # Whole numbers decide each step, so no layout can round it differently.
            steps = ops.sign(demand.sum() - demand * self._count).astype(np.float32)
            self.balance_bias.assign(self.balance_bias + steps * float(self.balance_rate))
        return y, self._stats(decision, demand, served, real, counted) if stats else None

    def _shared_output(self, shared: Module, x: Tensor) -> Tensor:
        output = shared(x)
        if not isinstance(output, Tensor) or output.shape != x.shape:
            raise ValueError(f"shared must return a tensor shaped like x, got {describe(output)}")
        return output if self.shared_gate is None else output * self.shared_gate(x).sigmoid()

    def _stats(
        self, decision: _Decision, demand: Tensor, served: Tensor, real: Tensor | None, counted: Tensor | None
    ) -> MoEStats:
        weights, choices, logits, noisy = decision
        dtype, top_k = weights.dtype, choices.shape[-1]
        # The means of an empty batch are 0.
        tokens = max(choices.size // top_k, 1) if counted is None else ops.maximum(counted, 1).astype(dtype)
        shares = demand.astype(dtype) * (self._count / top_k / tokens / tokens)
        if logits is None or noisy is None:
            balance_loss = _unpadded(weights * shares[choices], real).sum()
            z_loss = zeros_like(balance_loss)
        else:
            balance_loss = (_unpadded(self._routing.probabilities(noisy), real) * shares).sum()
            z_loss = _unpadded(logits.logsumexp(-1, keepdims=True), real).square().sum() / tokens
        return MoEStats(balance_loss, served, (demand - served).sum(), z_loss)

    def _decide(self, x: Tensor) -> _Decision:
        logits, dtype = self._gate_output(x), arithmetic_dtype(x.dtype)
        if isinstance(logits, tuple) and len(logits) == 2:
            weights, choices = (as_tensor(part, device=x.device) for part in logits)
            fits = weights.shape == choices.shape and choices.shape[:-1] == x.shape[:-1] and choices.shape[-1] > 0
            if not fits or choices.dtype.kind not in "iu":
                raise ValueError(
                    f"the gate must return weights and integer choices, each [..., k]; got {describe(logits)}"
                )
            if self._routing != Routing(scale=self._routing.scale) or self.balance_bias is not None:
                raise ValueError("score, normalize, groups and balance_rate need a gate that returns logits")
            return _Decision(ops.where(choices >= 0, weights.astype(dtype), 0), choices.astype(np.int64))
        if not isinstance(logits, Tensor) or logits.shape != (*x.shape[:-1], self._count):
            raise ValueError(
                f"the gate must return logits [..., {self._count}], or (weights, choices); got {describe(logits)}"
            )
        noisy = logits = logits if logits.dtype == dtype else logits.astype(dtype)
        if self._rule == "switch" and self.training and self.jitter:
            noisy = _jittered(logits, self.jitter)
        return _Decision(*self._routing.choose(noisy, self.top_k, self.balance_bias), logits, noisy)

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


def _unpadded(values: Tensor, real: Tensor | None, fill: int = 0) -> Tensor:
    return values if real is None else ops.where(real, values, fill)


def _jittered(x: Tensor, jitter: float) -> Tensor:
    return (x * (1 + (2 * _draws(x, x) - 1) * float(jitter))).astype(x.dtype)


def _draws(shaped: Tensor, x: Tensor) -> Tensor:
    return uniform()(like(shaped, arithmetic_dtype(x.dtype)))


def _checked_factor(factor: Any) -> float | None:
    if factor is not None and (not isinstance(factor, Real) or not 0 < float(factor) < math.inf):
        raise ValueError("capacity_factor must be a positive number, or None to drop nothing")
    return None if factor is None else float(factor)
