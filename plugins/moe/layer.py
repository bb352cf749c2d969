"""The experts of an MoE layer as one op. What lies between its ends depends on the layout, and stays private."""

from typing import Literal

import numpy as np

from shardwise.core import Tensor, common_mesh, composite, is_float, ops, tiling_of
from shardwise.dist import Tiling
from shardwise.plugins.moe.exchange import combine, dispatch
from shardwise.plugins.moe.grouped import grouped_linear
from shardwise.plugins.moe.route import plan_route

_CHOICES = np.array([[[0, 3], [3, 0], [1, 0]], [[3, 1], [0, 1], [0, 3]]])


@composite(samples=[((2, 3, 4), _CHOICES, (2, 3, 2), (5, 4, 3), (5, 3), (5, 3, 4), (5, 4), "gelu_tanh")])
def _mix_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    activation: Literal["gelu_tanh", "gelu", "relu"],
) -> tuple[Tensor, Tensor]:
    """Each token's weighted sum over its chosen experts, split like `x`; and how many choices each expert served."""
    parameters = [up_weight, up_bias, down_weight, down_bias]
    _check(x, choices, weights, parameters)
    mesh = common_mesh([tiling_of(tensor).layout for tensor in (x, choices, weights, *parameters)])
    route = plan_route(mesh, x, choices, up_weight)
    rows = dispatch(x.reshape(*x.shape[:-1], 1, x.shape[-1]), route)
    rows = grouped_linear(route.counts, rows, up_weight, up_bias)
    rows = ops.relu(rows) if activation == "relu" else ops.gelu(rows, "none" if activation == "gelu" else "tanh")
    rows = grouped_linear(route.counts, rows, down_weight, down_bias)
    y = ops._weighted_sum(combine(rows, route), weights)
    splits = tiling_of(x).layout.splits
    if tiling_of(y).layout.splits != splits:
        y = ops.reshard(y, mesh, Tiling.of(mesh, y.shape, splits).layout.placements)
    return y, route.tokens_per_expert


def _check(x: Tensor, choices: Tensor, weights: Tensor, parameters: list[Tensor]) -> None:
    if x.ndim < 2 or choices.shape[:-1] != x.shape[:-1] or weights.shape != choices.shape:
        raise ValueError("x must be [tokens..., width], and choices and weights [tokens..., k]")
    count, hidden, width = (*parameters[1].shape, 0, 0)[:2] + x.shape[-1:]
    if [p.shape for p in parameters] != [
        (count, width, hidden),
        (count, hidden),
        (count, hidden, width),
        (count, width),
    ]:
        raise ValueError(
            "the experts' parameters must be [E, width, hidden], [E, hidden], [E, hidden, width], [E, width]"
        )
    if not is_float(x.dtype) or any(tensor.dtype != x.dtype for tensor in (weights, *parameters)):
        raise TypeError("the input and the parameters must have one float dtype; convert with astype() or to()")


OPS = [_mix_experts]
