"""The two ways in which users spell a layout: a placement per mesh axis, or a mesh axis per tensor dimension."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwise.dist.layout.mesh import ProcessMesh, axis_number

REDUCE_TYPES = ("sum", "avg", "max", "min", "prod", "any", "all")


class Placement:
    """How a tensor lies along one mesh axis: `Shard`, `Replicate` or `Partial`."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Whether this is a `Shard`, and if `dim` is given, one of that dimension."""
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        """Whether this is `Replicate()`."""
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        """Whether this is a `Partial`."""
        return isinstance(self, Partial)


@dataclass(frozen=True, init=False)
class Shard(Placement):
    """The placement that splits the tensor's dimension `dim` among the ranks along a mesh axis.

    Of `n` entries over `p` ranks, each rank takes `ceil(n / p)` while any are left, so the last shards may be short or
    empty.
    """

    dim: int

    def __init__(self, dim: int) -> None:
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise TypeError(f"Shard: dim must be the number of a tensor dimension, got {dim!r}")
        vars(self)["dim"] = operator.index(dim)

    def get_dim(self) -> int:
        """The tensor dimension that is split."""
        return self.dim


@dataclass(frozen=True)
class Replicate(Placement):
    """The placement under which every rank along a mesh axis holds the same values."""


@dataclass(frozen=True, init=False, repr=False)
class Partial(Placement):
    """The placement under which the tensor is the sum of what the ranks along a mesh axis hold.

    Only a sum can stay partial. Any other `reduce_type`, which is "avg", "max", "min", "prod", "any" or "all", is
    reduced at once, and gives a tensor that is replicated.
    """

    _reduce_type: str

    def __init__(self, reduce_type: str = "sum") -> None:
        if reduce_type not in REDUCE_TYPES:
            raise ValueError(f"Partial: reduce_type must be one of {REDUCE_TYPES}, got {reduce_type!r}")
        object.__setattr__(self, "_reduce_type", reduce_type)

    def reduce_type(self) -> str:
        """How the ranks' values are combined, such as "sum", the default."""
        return self._reduce_type

    def __repr__(self) -> str:
        return f"Partial(reduce_type={self._reduce_type.upper()})"


Placements = Sequence[Placement] | Mapping[str, Placement]


class DistAttr:
    """A layout that is spelled by tensor dimension, as JAX's `PartitionSpec` is, for `shard_tensor(dist_attr=...)`.

    Args:
        mesh: The mesh that the tensor is placed on.
        sharding_specs: For each dimension of the tensor, the name of the mesh axis that splits it, or None.
    """

    def __init__(self, mesh: ProcessMesh, sharding_specs: Sequence[str | None]) -> None:
        if not isinstance(mesh, ProcessMesh):
            raise ValueError(f"DistAttr: mesh must be a ProcessMesh, got {mesh!r}")
        if not isinstance(sharding_specs, list | tuple):
            raise ValueError(f"DistAttr: sharding_specs must be a list of axis names and None, got {sharding_specs!r}")
        for name in sharding_specs:
            if name is not None and (name not in mesh.dim_names or sharding_specs.count(name) > 1):
                raise ValueError(f"DistAttr: {sharding_specs} may use each of the axes {mesh.dim_names} at most once")
        self.process_mesh = mesh
        self.sharding_specs = list(sharding_specs)

    @property
    def dims_mapping(self) -> list[int]:
        """`sharding_specs` as axis numbers, with -1 for None."""
        return [-1 if name is None else axis_number(self.process_mesh, name) for name in self.sharding_specs]

    @property
    def placements(self) -> list[Placement]:
        """The same layout as a placement for each mesh axis."""
        specs = self.sharding_specs
        return [Shard(specs.index(name)) if name in specs else Replicate() for name in self.process_mesh.dim_names]

    def __repr__(self) -> str:
        return f"DistAttr({self.process_mesh}, {self.sharding_specs})"


def per_axis(mesh: ProcessMesh, placements: Placements | None) -> list[Placement]:
    """`placements` as a list with one entry for each axis of `mesh`.

    It may be such a list, a dict by axis name, or None. The axes that it leaves out are replicated.
    """
    if placements is None:
        placements = {}
    if type(placements) is not list and isinstance(placements, Mapping):
        given = {axis_number(mesh, name): placement for name, placement in placements.items()}
        placements = [given.get(axis, Replicate()) for axis in range(mesh.ndim)]
    if not isinstance(placements, (list, tuple)) or False in [isinstance(p, Placement) for p in placements]:
        raise TypeError(
            f"placements must be a list, or a dict by axis name, of Shard(dim), Replicate() and Partial(); "
            f"got {placements!r}"
        )
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"got {len(placements)} placement(s) for the {mesh.ndim} mesh axes {mesh.dim_names}; give one per axis, "
            f"or a dict by axis name"
        )
    return list(placements)
