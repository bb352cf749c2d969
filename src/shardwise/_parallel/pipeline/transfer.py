"""Handing tensors to a mesh whose ranks have not seen them, and so must be told their shapes and layouts."""

from collections.abc import Sequence
from typing import Any

from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of
from shardwise.core.tensor.dtypes import as_dtype
from shardwise.core.tensor.sparse import SelectedRows
from shardwise.dist.comm.collectives import broadcast
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Piece, Tiling
from shardwise.dist.reshard.executor import redistribute
from shardwise.dist.runtime.world import get_rank, ranks_of


def tell(description: Any, source: ProcessMesh | None, *others: ProcessMesh | None) -> Any:
    """What the ranks of `source` pass, on the ranks of the other meshes too."""
    knowing = ranks_of(source)
    learning = [rank for rank in ranks_of(*others) if rank not in knowing]
    if learning and get_rank() in (group := (knowing[0], *learning)):
        return broadcast(description, knowing[0], group)
    return description


def carried_over(tiling: Tiling, mesh: ProcessMesh | None) -> Tiling:
    """Split evenly on `mesh`, along the axes of the same names; or on a mesh of one shape, the same numbers."""
    old = tiling.layout.mesh
    if old is None or mesh is None:
        return Tiling.of(mesh, tiling.shape)
    names = mesh.dim_names if old.shape == mesh.shape and not {*old.dim_names} & {*mesh.dim_names} else old.dim_names
    splits = [[names[axis] for axis in axes if names[axis] in mesh.dim_names] for axes in tiling.layout.splits]
    return Tiling.of(mesh, tiling.shape, [tuple(map(mesh.dim_names.index, kept)) for kept in splits])


def announce(
    values: Sequence[Tensor | SelectedRows | None], source: ProcessMesh | None, *others: ProcessMesh | None
) -> list[Any]:
    """`values` as the ranks of `source` have them, and without data on those of `others`, which pass nothing."""
    found = tell([_description(value) for value in values], source, *others)
    if get_rank() in ranks_of(source) or get_rank() not in ranks_of(*others):
        return list(values)
    return [entry and _described(entry, source) for entry in found]


def transfer(
    values: Sequence[Tensor | None], source: ProcessMesh | None, target: ProcessMesh | None
) -> list[Tensor | None]:
    """`values` as new leaves on `target`. The ranks of both meshes call it; those outside `source` pass nothing."""

    def moved(value: Tensor) -> Tensor:
        piece = piece_of(value, value._tiling if value.is_dist() else Tiling.of(source, value.shape), rounded=False)
        return from_piece(redistribute(piece, carried_over(piece.tiling, target))).requires_grad_(value.requires_grad)

    return [None if value is None else moved(value) for value in announce(values, source, target)]


def _described(entry: dict[str, Any], mesh: ProcessMesh | None) -> Tensor | SelectedRows:
    if "height" in entry:
        return SelectedRows(_described(entry["rows"], mesh), _described(entry["value"], mesh), entry["height"])
    offsets = entry["offsets"] and [dim_offsets and tuple(dim_offsets) for dim_offsets in entry["offsets"]]
    tiling = Tiling.of(mesh, tuple(entry["shape"]), [*map(tuple, entry["splits"])], entry["partial"], offsets)
    piece = Piece(None, tiling, as_dtype(entry["dtype"]), entry["id"], entry["device"])
    return from_piece(piece).requires_grad_(entry["requires_grad"])


def _description(value: Tensor | SelectedRows | None) -> dict[str, Any] | None:
    if value is None:
        return None
    if isinstance(value, SelectedRows):
        return {"rows": _description(value.rows), "value": _description(value.value), "height": value.height}
    layout = value._spec.layout
    return {
        "shape": value.shape,
        "dtype": value.dtype.name,
        "splits": layout.splits,
        "partial": layout.partial,
        "offsets": value._offsets,
        "requires_grad": value.requires_grad,
        "id": value._lineage,
        "device": value.device,
    }
