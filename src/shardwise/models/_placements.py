"""Where a model's tensors and batches go on a mesh, by the names of its axes."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from shardwise._functions.placing import shard_tensor, tensor
from shardwise._parallel.shard_layer import shard_layer
from shardwise.core.tensor._tensor import Tensor
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placement, Placements, Replicate, Shard
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.world import require_usable
from shardwise.nn import Module

_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj")
# The dimension that the axis "tp" splits.
_TENSOR_PARALLEL = {
    "embed_tokens.weight": 0,
    "lm_head.weight": 1,
    **{f"*.{name}.weight": 1 for name in _BY_OUTPUT},
    **{f"*.{name}.bias": 0 for name in _BY_OUTPUT},
    "*.o_proj.weight": 0,
    "*.down_proj.weight": 0,
    "*.experts.gate_weight": 2,
    "*.experts.up_weight": 2,
    "*.experts.down_weight": 1,
}


def place(model: Module, mesh: ProcessMesh | None, placements: Mapping[str, Placements] | None) -> None:
    """`placements` come before the defaults."""
    if placements is not None and not isinstance(placements, Mapping):
        raise TypeError(f"placements must be a dict from patterns to placements, got {placements!r}")
    if mesh is None:
        if placements:
            raise ValueError("placements need a mesh")
        return
    axes, table = require_usable(mesh).dim_names, dict(placements or {})
    expert_axis, names = "ep" if "ep" in axes else axes[0], list(model.state_dict())

    def along(axis: str, pattern: str, dim: int) -> Placement:
        if axis == expert_axis and ".experts." in pattern:
            return Shard(0)
        return Shard(dim) if axis == "tp" else Replicate()

    for pattern, dim in _TENSOR_PARALLEL.items():
        if any(fnmatchcase(name, pattern) for name in names):
            table.setdefault(pattern, [along(axis, pattern, dim) for axis in axes])
    shard_layer(model, mesh, table)


def placed_batch(batch: Array, beside: Tensor) -> Tensor:
    """On the mesh and device of `beside`, and split by the axes "dp" and "ep" if there are rows enough."""
    if (mesh := beside.process_mesh) is None:
        return tensor(batch, device=beside.device)
    rows, placements = len(batch), list[Placement]()
    for axis, size in zip(mesh.dim_names, mesh.shape, strict=True):
        splits = axis in ("dp", "ep") and rows >= size > 1
        placements.append(Shard(0) if splits else Replicate())
        rows //= size if splits else 1
    return shard_tensor(batch, mesh, placements, device=beside.device)
