"""A grid of ranks with named axes."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.dist.runtime.process import this_process

Axes = tuple[int, ...]
"""Mesh axes, by number."""
Coordinate = tuple[int, ...]
Group = tuple[int, ...]
"""The ranks that take part in a collective, in the order of their data."""


class ProcessMesh:
    """A grid of distinct ranks with named axes, on which tensors are placed.

    `init_mesh` makes one of all the job's ranks. Indexing gives a sub-mesh: `mesh[0]` and `mesh[:2]` work as in NumPy,
    and `mesh["tp"]` is the line along that axis through the calling rank.

    Args:
        ranks: A nested list or an array of ranks, whose shape is the mesh's.
        dim_names: A name for each axis. The default is "d0", "d1" and so on.
    """

    def __init__(self, ranks: ArrayLike, dim_names: Sequence[str] | None = None) -> None:
        self._grid = _checked_grid(ranks)
        self._names = _checked_names(dim_names, self._grid.ndim)
        self._ranks: Group = tuple(self._grid.ravel().tolist())
        self._coordinates = dict(zip(self._ranks, itertools.product(*map(range, self._grid.shape)), strict=True))
        self._highest_rank = max(self._ranks)
        self._hash = hash((self.shape, self._ranks, self._names))

    @property
    def mesh(self) -> NDArray[np.int64]:
        """The ranks, as an array of the mesh's shape."""
        return self._grid.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return self._grid.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._grid.ndim

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._grid.size

    @property
    def process_ids(self) -> list[int]:
        """The ranks in row-major order."""
        return list(self._ranks)

    @property
    def dim_names(self) -> list[str]:
        """The names of the axes."""
        return list(self._names)

    def contains(self, rank: int) -> bool:
        """Whether `rank` is in the mesh, as `rank in mesh` tells too."""
        return rank in self._coordinates

    __contains__ = contains

    def get_dim_size(self, dim: str | int) -> int:
        """The length of an axis, given by name or number."""
        return self.shape[axis_number(self, dim)]

    def get_rank_by_dim_and_process_id(self, dim: str | int, process_id: int) -> int:
        """A rank's coordinate along an axis, or -1 outside the mesh."""
        axis, place = axis_number(self, dim), self._coordinates.get(process_id)
        return -1 if place is None else place[axis]

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> "ProcessMesh":
        """The mesh with the axis `dim_name` first, or given an `index`, the sub-mesh at that coordinate along it."""
        axis = axis_number(self, dim_name)
        names = [self._names[axis], *self._names[:axis], *self._names[axis + 1 :]]
        moved = ProcessMesh(np.moveaxis(self._grid, axis, 0), names)
        return moved if index is None else moved[index]

    def get_submesh_with_dim(self, dim_name: str) -> "ProcessMesh | None":
        """The line along the axis `dim_name` through the calling rank, or None on a rank outside the mesh."""
        axis_number(self, dim_name)
        return self[dim_name] if self.contains(this_process.rank()) else None

    def __getitem__(self, index: Any) -> "ProcessMesh":
        """A sub-mesh: by integers and slices as in NumPy, or by axis names, the one through the calling rank."""
        entries = index if isinstance(index, tuple) else (index,)
        if entries and all(isinstance(entry, str) for entry in entries):
            axes = tuple(axis_number(self, name) for name in entries)
            if len(set(axes)) < len(axes) or not self.contains(rank := this_process.rank()):
                raise ValueError(f"{self}[{index!r}]: name each axis once, and only on the mesh's own ranks")
            return ProcessMesh(np.reshape(group_along(self, axes, rank), [self.shape[a] for a in axes]), entries)
        if not all(isinstance(entry, int | np.integer | slice) and not isinstance(entry, bool) for entry in entries):
            raise TypeError(f"{self}[{index!r}]: index a mesh by integers and slices, or by axis names")
        try:
            ranks = self._grid[entries]
        except IndexError as error:
            raise IndexError(f"{self}[{index!r}]: {error}") from None
        kept = [name for name, entry in itertools.zip_longest(self._names, entries) if not hasattr(entry, "__index__")]
        return ProcessMesh(ranks, kept) if kept else ProcessMesh([ranks], self._names[-1:])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, ProcessMesh) and self._names == other._names and same_grid(self, other)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMesh, (self._grid, self._names)

    def __repr__(self) -> str:
        return f"ProcessMesh({self._grid.tolist()}, {self.dim_names})"


def same_grid(a: ProcessMesh, b: ProcessMesh) -> bool:
    """Whether two meshes differ in nothing but their axis names."""
    return a is b or (a.shape == b.shape and a._ranks == b._ranks)


def axis_number(mesh: ProcessMesh, dim: str | int) -> int:
    """The position of an axis that is given by its name or by a number, which may be negative."""
    if isinstance(dim, str) and dim in mesh._names:
        return mesh._names.index(dim)
    if isinstance(dim, int) and -mesh.ndim <= dim < mesh.ndim:
        return dim % mesh.ndim
    raise ValueError(f"{mesh} has no axis {dim!r}; use one of {mesh.dim_names}")


def coordinate_of(mesh: ProcessMesh | None, rank: int) -> Coordinate | None:
    """The index of `rank` along each axis of `mesh`, or None outside the mesh. With no mesh it is `()`."""
    return () if mesh is None else mesh._coordinates.get(rank)


@lru_cache(maxsize=4096)
def group_along(mesh: ProcessMesh | None, axes: Axes, rank: int) -> Group:
    """The ranks whose coordinates differ from `rank`'s only along `axes`, with the last of `axes` varying fastest."""
    if mesh is None or not axes:
        return (rank,)
    here = mesh._coordinates[rank]
    block = mesh._grid[tuple(slice(None) if axis in axes else index for axis, index in enumerate(here))]
    return tuple(block.transpose([sorted(axes).index(axis) for axis in axes]).ravel().tolist())


def _checked_grid(ranks: ArrayLike) -> NDArray[np.int64]:
    problem = f"ProcessMesh: ranks must be a rectangular, non-empty list of distinct integers from 0 up, got {ranks!r}"
    try:
        grid = np.array(ranks)
    except ValueError:
        raise ValueError(problem) from None
    if grid.dtype.kind not in "iu" or not grid.ndim or not grid.size:
        raise ValueError(problem)
    if grid.min() < 0 or len(set(grid.flat)) < grid.size:
        raise ValueError(problem)
    return grid.astype(np.int64)


def _checked_names(dim_names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    if dim_names is None:
        return tuple(f"d{axis}" for axis in range(ndim))
    names = tuple(dim_names) if isinstance(dim_names, list | tuple) else ()
    if len(names) != ndim or not all(isinstance(name, str) for name in names) or len(set(names)) < ndim:
        raise ValueError(f"ProcessMesh: dim_names must list {ndim} distinct string(s), one per axis, got {dim_names!r}")
    return names
