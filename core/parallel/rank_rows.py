"""State that each rank keeps for itself, in a form that can move to another number of ranks."""

from typing import Self

from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of, placeholder
from shardwise.core.tensor.dtypes import DType
from shardwise.dist.guard.lineage import blank_leaf
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Shape, Tiling


class RankRows(Tensor):
    """A tensor with one row for each rank of its mesh, which stands for the mean of those rows.

    Loaded on as many ranks, each gets its own row back. On any other number each gets the mean, which keeps it.
    """

    @classmethod
    def zeros(cls, mesh: ProcessMesh | None, shape: Shape, dtype: DType, device: str) -> Self:
        """They take no memory until they are written to."""
        splits = [() if mesh is None else tuple(range(mesh.ndim)), *[()] * len(shape)]
        tiling = Tiling.of(mesh, (1 if mesh is None else mesh.size, *shape), splits)
        rows = cls.__new__(cls)
        rows._hold(piece_of(placeholder(tiling, dtype, blank_leaf(mesh), device)))
        return rows

    def refitted(self, rows: Tensor) -> Tensor:
        """`rows`, which may be those of another number of ranks, with this tensor's number. Communicates."""
        if rows.shape == self.shape or not rows.ndim or not len(rows) or rows.shape[1:] != self.shape[1:]:
            return rows
        mean = piece_of(rows.detach().mean(0, keepdims=True), Tiling.of(self.process_mesh, (1, *self.shape[1:])))
        return from_piece(mean._replace(tiling=self._tiling))
