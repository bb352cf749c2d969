"""Tensors from nothing. Every rank of a mesh makes the same call, and creates only its shard."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise._functions.operands import Lengths
from shardwise._functions.placing import shard_tensor, tensor
from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of, placeholder
from shardwise.core.tensor.dtypes import as_array, as_dtype, is_float
from shardwise.core.tensor.meta import checked_shape
from shardwise.core.tensor.parameter import Initializer
from shardwise.dist.devices import checked_device
from shardwise.dist.guard.lineage import blank_leaf
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placements
from shardwise.dist.layout.tiling import Array, Tiling
from shardwise.dist.runtime.world import require_usable


def created(
    name: str,
    fill: Initializer,
    shape: Lengths,
    dtype: DTypeLike | None,
    mesh: ProcessMesh | None,
    placements: Placements | None,
    device: str | None,
    requires_grad: bool,
) -> Tensor:
    """The common part of all creators: `fill` makes the values from a placeholder."""
    with naming(name, shape=shape, dtype=dtype, mesh=mesh, placements=placements):
        device = checked_device(device)
        shape, dtype = checked_shape(shape if isinstance(shape, Sequence) else [operator.index(shape)]), as_dtype(dtype)
        if mesh is None and placements is None:
            tiling = Tiling.of(None, shape)
        else:
            tiling = Tiling.placed(require_usable(mesh), shape, placements, dtype)
        values = fill(placeholder(tiling.with_partial(()), dtype, blank_leaf(mesh), device))
        return from_piece(piece_of(values, tiling)).requires_grad_(requires_grad)


def full(
    shape: Lengths,
    fill_value: float,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`fill_value` everywhere, by default in the dtype that `tensor` would give it."""
    with naming("full", shape=shape, fill_value=fill_value, dtype=dtype):
        value = as_array(fill_value, dtype)
    return created("full", filled(value), shape, value.dtype, mesh, placements, device, requires_grad)


def zeros(
    shape: Lengths,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """0 everywhere."""
    return created("zeros", filled(0), shape, dtype, mesh, placements, device, requires_grad)


def ones(
    shape: Lengths,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """1 everywhere."""
    return created("ones", filled(1), shape, dtype, mesh, placements, device, requires_grad)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced values, as in NumPy: int64 if all arguments are integers, and otherwise the default dtype."""
    with naming("arange", start=start, stop=stop, step=step, mesh=mesh, placements=placements):
        if step == 0:
            raise ValueError("step must not be 0")
        values = np.arange(start, stop, step)
        dtype = values.dtype if dtype is None and values.dtype.kind != "f" else dtype
        return _from_values(values, dtype, mesh, placements, device)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    with naming("linspace", start=start, stop=stop, num=num, mesh=mesh, placements=placements):
        return _from_values(np.linspace(start, stop, num, endpoint), dtype, mesh, placements, device)


def _from_values(
    values: Array, dtype: DTypeLike | None, mesh: ProcessMesh | None, placements: Placements | None, device: str | None
) -> Tensor:
    if mesh is None and placements is None:
        return tensor(values, as_dtype(dtype), device)
    return shard_tensor(values, mesh, placements, dtype=as_dtype(dtype), device=device)


def eye(
    n: int,
    m: int | None = None,
    k: int = 0,
    *,
    dtype: DTypeLike | None = None,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: str | None = None,
) -> Tensor:
    """An `n` by `m` matrix, by default square, with ones on its `k`-th diagonal."""

    def fill(template: Tensor) -> Tensor:
        rows, columns = template.shape
        row = ops.full_like(like(template, np.int64), operator.index(k)) + np.arange(rows)[:, None]
        return (row == np.arange(columns)).astype(template.dtype)

    return created("eye", fill, (n, n if m is None else m), dtype, mesh, placements, device, False)


def zeros_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros with the shape and splits of `x`, and by default its dtype."""
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    """Ones with the shape and splits of `x`, and by default its dtype."""
    return full_like(x, 1, dtype=dtype)


def full_like(x: Tensor, fill_value: float, *, dtype: DTypeLike | None = None) -> Tensor:
    """`fill_value` with the shape and splits of `x`, and by default its dtype."""
    template = like(x, dtype)
    is_rounded = isinstance(fill_value, float) and not is_float(template.dtype)  # to the default dtype, on the way
    return ops.full_like(template, np.float64(fill_value) if is_rounded else fill_value)


def like(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A placeholder that is split as `x` is. Making it neither reads `x` nor resolves its partial sums."""
    x = x if isinstance(x, Tensor) else tensor(x)
    return placeholder(x._tiling.with_partial(()), x.dtype if dtype is None else as_dtype(dtype), x._lineage, x.device)


def filled(value: Any) -> Initializer:
    return lambda template: ops.full_like(template, value)
