"""Learning a tensor's global shape from the ranks' local shards."""

import itertools

import numpy as np

from shardwise.dist.comm.collectives import all_gather
from shardwise.dist.layout.mesh import ProcessMesh, coordinate_of, group_along
from shardwise.dist.layout.tiling import MAX_DIMS, Array, Layout, Piece, Shape, Tiling

_MISFIT = "the ranks' local shards do not form one tensor"


def gather_shapes(local: Array, mesh: ProcessMesh) -> dict[int, Shape]:
    """The shape of each rank's array `local`, by rank. Every rank of `mesh` must call it.

    All of them raise if the arrays differ in their dtype or their number of dimensions.
    """
    header = np.full(MAX_DIMS + 1, -1)
    header[: local.ndim + 1] = [int.from_bytes(local.dtype.name.encode().ljust(8)), *local.shape]
    subject = Piece(header, Tiling.of(mesh, header.shape), header.dtype)
    rows = all_gather(header, [header.size] * mesh.size, tuple(mesh.process_ids), subject)
    found = [
        (dtype.to_bytes(8).decode().strip(), [length for length in lengths if length >= 0])
        for dtype, *lengths in rows.reshape(mesh.size, -1).tolist()
    ]
    if len({(dtype, len(shape)) for dtype, shape in found}) > 1:
        listing = ", ".join(f"{dtype}{shape}" for dtype, shape in found)
        raise ValueError(f"{_MISFIT}: {listing}; give them one dtype, and the same number of dimensions")
    return {rank: tuple(shape) for rank, (_, shape) in zip(mesh.process_ids, found, strict=True)}


def joined(shapes: dict[int, Shape], layout: Layout, dtype: object = "") -> Tiling:
    """The tiling that local shards of these `shapes`, by rank, make up under the placements of `layout`.

    The shards may be uneven. If they do not fit together it raises `ValueError`, and `dtype` only goes into that
    message.
    """
    mesh, first = layout.mesh, next(iter(shapes))
    dim_offsets = [
        tuple(itertools.accumulate((shapes[rank][dim] for rank in group_along(mesh, axes, first)), initial=0))
        for dim, axes in enumerate(layout.splits)
    ]
    regular = Tiling.of(mesh, tuple(along[-1] for along in dim_offsets), layout.splits)
    offsets = [None if along == regular.dim_offsets(dim) else along for dim, along in enumerate(dim_offsets)]
    tiling = Tiling.of(mesh, regular.shape, layout.splits, layout.partial, offsets, layout.per_rank)
    if any(tiling.box(coordinate_of(mesh, rank) or ()).shape != shape for rank, shape in shapes.items()):
        found = ", ".join(f"{dtype}{list(shape)}" for shape in shapes.values())
        raise ValueError(f"{_MISFIT}: {found}; their lengths may differ only along the dimensions that are sharded")
    return tiling
