"""The experts of an MoE layer as one op. What lies between its ends depends on the layout, and stays private."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from shardwise.core import (
    Tensor,
    arithmetic_dtype,
    common_mesh,
    composite,
    from_piece,
    is_float,
    ops,
    piece_of,
    piece_on,
    remade_for_backward,
    tiling_of,
)
from shardwise.dist import Piece, Tiling, get_rank
from shardwise.plugins.moe.exchange import combine, dispatch
from shardwise.plugins.moe.route import Route, plan_route

Activation = Literal["gelu_tanh", "gelu", "relu", "swiglu"]
# (expert, its rows, each one's flat position among all ranks' choices, its parameters) -> rows
Expert = Callable[[int, Tensor, Tensor, list[Tensor]], Tensor]

_CHOICES = np.array([[[0, 3], [3, 0], [1, 0]], [[3, 1], [0, 1], [0, 3]]])
_MLP = [(5, 4, 3), (5, 3), (5, 3, 4), (5, 4)]
_SAMPLE = ((2, 3, 4), _CHOICES, (2, 3, 2))


@composite(
    samples=[
        (*_SAMPLE, _MLP, "gelu_tanh"),
        (*_SAMPLE, _MLP + _MLP[:2], "swiglu", 1.25, np.array(6), _CHOICES != 1),
        (*_SAMPLE, [(5, 4)], lambda expert, rows, numbers, own: (rows * own[0]).tanh() + expert, 1.0),
    ]
)
def _mix_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    parameters: list[Tensor],
    experts: Activation | Expert,
    capacity_factor: float | None = None,
    tokens: Tensor | None = None,
    spared: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's weighted sum over its chosen experts, split like `x`; and each expert's choices, made and served.

    `parameters` are stacked by expert. `tokens` counts those that are no padding, and `spared` marks the choices
    that random routing lets through.
    """
    _check(x, choices, weights, parameters, experts)
    mesh = common_mesh([tiling_of(tensor).layout for tensor in (x, choices, weights, *parameters)])
    capacity = _capacity(capacity_factor, choices, tokens, len(parameters[0]))
    route = plan_route(mesh, x, choices, parameters[0], capacity, spared)
    rows = dispatch(x.reshape(*x.shape[:-1], 1, x.shape[-1]), route)
    rows = (
        _mlps(rows, route, parameters, experts) if isinstance(experts, str) else _each(rows, route, parameters, experts)
    )
    y = ops._weighted_sum(combine(rows, route), weights)
    splits = tiling_of(x).layout.splits
    if tiling_of(y).layout.splits != splits:
        y = ops.reshard(y, mesh, Tiling.of(mesh, y.shape, splits).layout.placements)
    return y, route.demand, route.served


def _capacity(factor: float | None, choices: Tensor, tokens: Tensor | None, experts: int) -> int | None:
    if factor is None:
        return None
    count: Any = math.prod(choices.shape[:-1])
    if tokens is not None:
        count = piece_of(tokens, tiling_of(tokens).with_partial(())).array or 0  # None outside the mesh
    return math.ceil(min(factor * choices.shape[-1] * int(count) / experts, choices.size))


def _mlps(rows: Tensor, route: Route, parameters: list[Tensor], activation: str) -> Tensor:
    up_weight, up_bias, down_weight, down_bias, *gate = parameters
    hidden = ops.grouped_linear(route.counts, rows, up_weight, up_bias)
    if activation == "swiglu":
        hidden = ops.silu(ops.grouped_linear(route.counts, rows, *gate)) * hidden
    elif activation == "relu":
        hidden = ops.relu(hidden)
    else:  # its input is kept in any case, and its output would be a fifth of all that a transformer keeps
        hidden = remade_for_backward(partial(ops.gelu, approximate="none" if activation == "gelu" else "tanh"), hidden)
    return ops.grouped_linear(route.counts, hidden, down_weight, down_bias)


def _each(rows: Tensor, route: Route, parameters: list[Tensor], expert: Expert) -> Tensor:
    """Run this rank's experts one by one, on its local shards."""
    owners, local = tiling_of(route.counts), rows.to_local()
    box: Any = owners.box_of(get_rank())
    stacks = [_beside_rows(parameter, owners).to_local() for parameter in parameters]
    offsets = [0, *np.cumsum(np.asarray(piece_of(route.counts).array)).tolist()]
    *parts, dropped = ops.split(local, offsets[1:]) if box.shape[1] else [local]
    numbers, results = _row_numbers(route, rows.device), []
    for place, (part, *own) in enumerate(zip(parts, *(stack.unbind() for stack in stacks if parts), strict=True)):
        result = expert(box.start[1] + place, part, numbers[offsets[place] : offsets[place + 1]], own)
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != (part.shape, part.dtype):
            raise ValueError(f"an expert must map [rows, width] to the same shape and dtype, and returned {result!r}")
        results.append(result)
    # Backward must reach the rows and all parameters on every rank, also on one without experts, or it would hang.
    nothing = sum(stack[:0].sum() for stack in stacks).astype(rows.dtype)  # type: ignore[union-attr]
    result = ops.concat([*results, dropped + nothing])
    return ops.from_local(result, tiling_of(rows)) if rows.is_dist() else result


def _row_numbers(route: Route, device: str) -> Tensor:
    """For each of this rank's rows, its flat position among all the choices, which no layout changes. Communicates."""
    shape = route.choices.shape
    box: Any = route.choices.box_of(get_rank())
    indices = np.ix_(*(np.arange(start, start + length) for start, length in zip(box.start, box.shape, strict=True)))
    own = sum(index * math.prod(shape[dim + 1 :]) for dim, index in enumerate(indices))
    piece = Piece(np.asarray(own, np.int64), route.choices, np.dtype(np.int64), piece_of(route.counts).lineage)
    numbers = dispatch(from_piece(piece_on(piece, device)).reshape(*shape, 1), route)
    return numbers.to_local().flatten()


def _beside_rows(parameter: Tensor, owners: Tiling) -> Tensor:
    """Split by expert as the counts are, and otherwise whole."""
    if owners.layout.mesh is None:
        return parameter
    whole = Tiling.of(owners.layout.mesh, parameter.shape)
    return ops.reshard_to(parameter, whole.with_dim(0, owners.layout.splits[1], owners.dim_offsets(1)))


def _check(x: Tensor, choices: Tensor, weights: Tensor, parameters: list[Tensor], experts: Activation | Expert) -> None:
    if x.ndim < 2 or choices.shape[:-1] != x.shape[:-1] or weights.shape != choices.shape or choices.dtype.kind != "i":
        raise ValueError("x must be [tokens..., width], and weights and the integer choices [tokens..., k]")
    if isinstance(experts, str):
        count, hidden, width = (*parameters[1].shape, 0, 0)[:2] + x.shape[-1:]
        up, down = [(count, width, hidden), (count, hidden)], [(count, hidden, width), (count, width)]
        if [p.shape for p in parameters] != up + down + up * (experts == "swiglu"):
            raise ValueError(
                "the experts' parameters must be [E, width, hidden], [E, hidden], [E, hidden, width], [E, width]"
            )
    alike = weights.dtype == arithmetic_dtype(x.dtype) or weights.dtype == x.dtype
    if not is_float(x.dtype) or not alike or (isinstance(experts, str) and {p.dtype for p in parameters} != {x.dtype}):
        raise TypeError("the input and the parameters must have one float dtype; convert with astype() or to()")


OPS = [_mix_experts]
