"""Making tensors: from data, and from nothing. Every rank of a mesh makes the same call and keeps only its piece."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise.core._tensor import Tensor, from_piece, host_piece, piece_of, placed_copy, placeholder
from shardwise.core.dtypes import as_array, as_dtype, require_cpu
from shardwise.core.errors import naming
from shardwise.core.grad_mode import recording
from shardwise.core.meta import checked_shape
from shardwise.core.parameter import Initializer, Parameter, hold_copy
from shardwise.core.registry import ops
from shardwise.dist.layout import Tiling
from shardwise.dist.lineage import next_leaf
from shardwise.dist.mesh import ProcessMesh
from shardwise.dist.placements import DistAttr, Placements
from shardwise.dist.world import require_usable

Lengths = int | Sequence[int]


def tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data` with no mesh. Arrays keep their dtype, and Python floats take the default one."""
    with naming("tensor", data=data, dtype=dtype, device=device):
        require_cpu(device)
        if isinstance(data, Tensor) and data.is_dist():
            raise ValueError("the data is distributed; read it with numpy(), or copy it with shard_tensor")
        piece = (
            piece_of(data.detach().astype(dtype or data.dtype)) if isinstance(data, Tensor) else host_piece(data, dtype)
        )
        return from_piece(placed_copy(piece, piece.tiling)).requires_grad_(requires_grad)


def shard_tensor(
    data: Any,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    *,
    dist_attr: DistAttr | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """A copy of `data` on a mesh, placed by `placements` (by default replicated) or by `dist_attr`.

    Every rank passes the whole value, and nothing is communicated unless `data` is itself distributed. The result
    is a new leaf, or a Parameter if `data` is one; only the result of a recorded op keeps its history.
    """
    with naming("shard_tensor", data=data, mesh=mesh, placements=placements, dist_attr=dist_attr):
        require_cpu(device)
        source = data if isinstance(data, Tensor) else from_piece(host_piece(data, dtype))
        if dist_attr is not None:
            mesh, placements = _spelled_by(dist_attr, source.ndim, alone=mesh is None and placements is None)
        mesh = require_usable(mesh)
        wants_grad = source.requires_grad if requires_grad is None else requires_grad
        if dtype is not None and as_dtype(dtype) != source.dtype:
            source = source.astype(dtype)
            wants_grad &= requires_grad is not None or source.dtype.kind == "f"
        if isinstance(data, Tensor) and not data.is_leaf and wants_grad and recording.get():
            return ops.reshard(source, mesh, placements)
        result = Tensor.__new__(Parameter if isinstance(data, Parameter) else Tensor)
        hold_copy(result, source, Tiling.placed(mesh, source.shape, placements, source.dtype))
        if isinstance(result, Parameter):
            result._placed_from = weakref.ref(data)
        return result.requires_grad_(wants_grad)


def _spelled_by(dist_attr: DistAttr, ndim: int, alone: bool) -> tuple[ProcessMesh, Placements]:
    if not isinstance(dist_attr, DistAttr) or not alone:
        raise TypeError("give either a mesh and placements, or a DistAttr as dist_attr")
    if len(dist_attr.sharding_specs) != ndim:
        raise ValueError(f"sharding_specs needs one entry for each of the data's {ndim} dimension(s)")
    return dist_attr.process_mesh, dist_attr.placements


def reshard(x: Tensor, mesh: ProcessMesh, placements: Placements) -> Tensor:
    """The same global value under new placements, differentiably. Every rank of both meshes must call it."""
    return ops.reshard(x, mesh, placements)


def dtensor_from_local(local: Tensor, mesh: ProcessMesh, placements: Placements) -> Tensor:
    """The tensor of which `local` is this rank's piece. The mesh's ranks exchange shapes, so pieces may be uneven."""
    return ops.dtensor_from_local(local, mesh, placements)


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
        require_cpu(device)
        shape, dtype = checked_shape(shape if isinstance(shape, Sequence) else [operator.index(shape)]), as_dtype(dtype)
        if mesh is None and placements is None:
            tiling = Tiling.of(None, shape)
        else:
            tiling = Tiling.placed(require_usable(mesh), shape, placements, dtype)
        values = fill(placeholder(tiling.with_partial(()), dtype, next_leaf(mesh)))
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
        dtype = as_dtype(values.dtype if dtype is None and values.dtype.kind != "f" else dtype)
        if mesh is None and placements is None:
            return tensor(values, dtype, device)
        return shard_tensor(values, mesh, placements, dtype=dtype, device=device)


def zeros_like(x: Tensor) -> Tensor:
    """Zeros with the shape, dtype and splits of `x`."""
    return ops.full_like(like(x), 0)


def ones_like(x: Tensor) -> Tensor:
    """Ones with the shape, dtype and splits of `x`."""
    return ops.full_like(like(x), 1)


def like(x: Any) -> Tensor:
    """A placeholder that is split as `x` is. Making it neither reads `x` nor resolves its pending sums."""
    x = x if isinstance(x, Tensor) else tensor(x)
    return placeholder(x._tiling.with_partial(()), x.dtype, x._lineage)


def filled(value: Any) -> Initializer:
    return lambda template: ops.full_like(template, value)
