"""The mixture-of-experts layer."""

from typing import NamedTuple

import numpy as np

from shardwise._creation import zeros_like
from shardwise.core._tensor import Tensor, as_tensor
from shardwise.core.dtypes import arithmetic_dtype
from shardwise.core.errors import naming
from shardwise.core.registry import ops
from shardwise.nn import functional as F
from shardwise.nn._layers import Linear, for_inputs, parameter, require_sizes
from shardwise.nn._module import Module

_ACTIVATIONS = ("gelu_tanh", "gelu", "relu")


class MoEStats(NamedTuple):
    """Replicated tensors that describe one call, over the global batch."""

    balance_loss: Tensor  # 1 when routing is even; add a small multiple of it to the loss
    tokens_per_expert: Tensor
    dropped: Tensor


class Experts(Module):
    """The two-layer MLPs of an MoE layer, stacked along dimension 0."""

    def __init__(self, width: int, hidden: int, count: int) -> None:
        self.up_weight = parameter((count, width, hidden), for_inputs(width))
        self.up_bias = parameter((count, hidden), for_inputs(width))
        self.down_weight = parameter((count, hidden, width), for_inputs(hidden))
        self.down_bias = parameter((count, width), for_inputs(hidden))


class MoE(Module):
    """Sends each token to its `top_k` likeliest experts, and maps [..., width] to `(y, stats)`.

    Placing `experts.*` with `Shard(0)` is expert parallelism, for any number of experts and ranks. No token is
    dropped. `activation` is "gelu_tanh", "gelu" or "relu".
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        gate: str = "topk",
        capacity_factor: float | None = None,
        activation: str = "gelu_tanh",
    ) -> None:
        require_sizes(self, width=width, hidden=hidden, num_experts=num_experts, top_k=top_k)
        if top_k > num_experts:
            raise ValueError(f"MoE: top_k={top_k} is more than num_experts={num_experts}; lower it")
        if gate != "topk" or capacity_factor is not None:
            raise ValueError(
                f"MoE: got gate={gate!r} and capacity_factor={capacity_factor!r}, but only dropless top-k routing is "
                f"available; leave both at their defaults"
            )
        if activation not in _ACTIVATIONS:
            raise ValueError(f"MoE: activation must be one of {_ACTIVATIONS}, got {activation!r}")
        self.top_k, self.activation = top_k, activation
        self.gate = Linear(width, num_experts, bias=False)
        self.experts = Experts(width, hidden, num_experts)

    def forward(self, x: Tensor) -> tuple[Tensor, MoEStats]:
        with naming("MoE", x=x, gate=self.gate.weight):
            x = as_tensor(x)
            width, count = self.gate.weight.shape
            if x.shape[-1:] != (width,):
                raise ValueError(f"x must be [..., {width}]")
            tokens = x if x.ndim > 1 else x[None]
            logits = self.gate(tokens)
            probabilities = F.softmax(logits)
            weights, choices = probabilities.topk(self.top_k)
            if self.top_k > 1:
                weights = F.softmax(ops.take_along_axis(logits, choices))  # the same, scaled to sum to 1
            experts = self.experts
            y, served = ops._mix_experts(
                tokens,
                choices,
                weights,
                experts.up_weight,
                experts.up_bias,
                experts.down_weight,
                experts.down_bias,
                self.activation,
            )
            # E * sum over experts of (share of the choices) * (mean probability); 0 for an empty batch.
            batch = max(x.size // width, 1)
            shares = served.astype(arithmetic_dtype(x.dtype)) * (count / (batch * self.top_k) / batch)
            balance_loss = (probabilities * shares).sum()
            dropped = zeros_like(balance_loss).astype(np.int64)
            return (y if x.ndim > 1 else y[0]), MoEStats(balance_loss, served, dropped)
