"""Making tensors: from data, and from nothing. Every rank of a mesh makes the same call and keeps only its piece."""

import inspect
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise._agreement import agree_on, fingerprint_of
from shardwise.core._dlpack import imported
from shardwise.core._tensor import Tensor, from_piece, host_piece, piece_of, placed_copy, placeholder
from shardwise.core.dtypes import as_array, as_dtype, is_float
from shardwise.core.errors import naming
from shardwise.core.grad_mode import recording
from shardwise.core.meta import checked_shape
from shardwise.core.parameter import Initializer, Parameter, hold_copy
from shardwise.core.registry import ops
from shardwise.dist.devices import CPU, checked_device
from shardwise.dist.layout import Array, Piece, Tiling
from shardwise.dist.lineage import blank_leaf
from shardwise.dist.mesh import ProcessMesh
from shardwise.dist.placements import DistAttr, Placements
from shardwise.dist.world import require_usable

Lengths = int | Sequence[int]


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
    """`fn(*args, **kwargs)` on a mesh. Given a creator such as `randn`, each rank makes only its own piece."""
    if inspect.isfunction(fn) and {"mesh", "placements"} <= inspect.signature(fn).parameters.keys():
        return fn(*args, mesh=mesh, placements=placements, **kwargs)
    return shard_tensor(fn(*args, **kwargs), mesh, placements)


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
    return ops.full_like(like(x, dtype), fill_value)


def like(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A placeholder that is split as `x` is. Making it neither reads `x` nor resolves its pending sums."""
    x = x if isinstance(x, Tensor) else tensor(x)
    return placeholder(x._tiling.with_partial(()), x.dtype if dtype is None else as_dtype(dtype), x._lineage, x.device)


def filled(value: Any) -> Initializer:
    return lambda template: ops.full_like(template, value)
