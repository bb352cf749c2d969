"""Tensors from data. Every rank of a mesh makes the same call, and keeps only its shard."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from shardwise.core.autograd.grad_mode import recording
from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.parallel.agreement import agree_on, fingerprint_of
from shardwise.core.tensor._dlpack import imported
from shardwise.core.tensor._tensor import Tensor, from_piece, host_piece, piece_of, placed_copy
from shardwise.core.tensor.dtypes import as_dtype, is_float
from shardwise.core.tensor.parameter import Parameter, hold_copy
from shardwise.dist.devices import CPU, checked_device
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import DistAttr, Placements
from shardwise.dist.layout.tiling import Piece, Tiling
from shardwise.dist.runtime.world import require_usable


def tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data` with no mesh. Arrays keep their dtype, and Python floats take the default one."""
    with naming("tensor", data=data, dtype=dtype, device=device):
        device = checked_device(device, data.device if isinstance(data, Tensor) else CPU)
        if isinstance(data, Tensor) and data.is_dist():
            raise ValueError("the data is distributed; read it with numpy(), or copy it with shard_tensor")
        piece = (
            piece_of(data.detach().astype(dtype or data.dtype)) if isinstance(data, Tensor) else host_piece(data, dtype)
        )
        return from_piece(placed_copy(piece, piece.tiling, device)).requires_grad_(requires_grad)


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

    Every rank of the mesh passes the whole value, and no data moves unless `data` is itself distributed. The result
    is a new leaf, or a Parameter if `data` is one; only the result of a recorded op keeps its history.
    """
    with naming("shard_tensor", data=data, mesh=mesh, placements=placements, dist_attr=dist_attr):
        source = data if isinstance(data, Tensor) else from_piece(host_piece(data, dtype))
        device = checked_device(device, source.device)
        if dist_attr is not None:
            mesh, placements = _spelled_by(dist_attr, source.ndim, alone=mesh is None and placements is None)
        mesh = require_usable(mesh)
        wants_grad = source.requires_grad if requires_grad is None else requires_grad
        if dtype is not None and as_dtype(dtype) != source.dtype:
            source = source.astype(dtype)
            wants_grad &= requires_grad is not None or is_float(source.dtype)
        if isinstance(data, Tensor) and not data.is_leaf and wants_grad and recording.get():
            return ops.reshard(source, mesh, placements).to(device)
        result = Tensor.__new__(Parameter if isinstance(data, Parameter) else Tensor)
        hold_copy(result, source, Tiling.placed(mesh, source.shape, placements, source.dtype), device)
        agree_on("shard_tensor", mesh, [result], [fingerprint_of(source, mesh)])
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


def from_dlpack(source: Any) -> Tensor:
    """A tensor with no mesh that shares the memory of a NumPy array, a PyTorch tensor or the like, on its device.

    It sees later writes to `source`, until it is itself overwritten, when it takes memory of its own.
    """
    with naming("from_dlpack", source=source):
        if not hasattr(source, "__dlpack__"):
            raise TypeError("the source must have a __dlpack__ method; to copy other data, use tensor()")
        array = imported(source)
        per_rank = isinstance(source, Tensor) and source._spec.layout.per_rank
        return from_piece(Piece(array, Tiling.of(None, array.shape, per_rank=per_rank), as_dtype(array.dtype)))


def dtensor_from_fn(
    fn: Callable[..., Any], mesh: ProcessMesh, placements: Placements, *args: Any, **kwargs: Any
) -> Tensor:
    """`fn(*args, **kwargs)` on a mesh. Given a creator such as `randn`, each rank makes only its own shard."""
    if inspect.isfunction(fn) and {"mesh", "placements"} <= inspect.signature(fn).parameters.keys():
        return fn(*args, mesh=mesh, placements=placements, **kwargs)
    return shard_tensor(fn(*args, **kwargs), mesh, placements)
