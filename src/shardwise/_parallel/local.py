"""Crossing between distributed tensors and the ranks' own shards."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwise._functions.random import salted
from shardwise.core.autograd._tape import reaches
from shardwise.core.errors import describe, naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor
from shardwise.dist.comm.collectives import all_reduce
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placement, Placements, per_axis
from shardwise.dist.layout.tiling import Piece, Tiling
from shardwise.dist.runtime.world import get_rank

Several = Placements | Sequence[Placements | None] | None


def dtensor_from_local(local: Tensor, mesh: ProcessMesh, placements: Placements) -> Tensor:
    """The tensor of which `local` is this rank's shard. The mesh's ranks exchange shapes, so shards may be uneven."""
    return ops.dtensor_from_local(local, mesh, placements)


def unshard_dtensor(x: Tensor) -> Tensor:
    """The global value as a tensor with no mesh, differentiably. Every rank of the mesh must call it."""
    with naming("unshard_dtensor", x=x):
        if not isinstance(x, Tensor) or not x.is_dist():
            raise ValueError("x must be a distributed tensor; one with no mesh is whole already")
        return ops._unshard(x)


def local_map(
    fn: Callable[..., Any], in_placements: Several, out_placements: Several, *, mesh: ProcessMesh | None = None
) -> Callable[..., Any]:
    """`fn`, a function of one rank's shards, as a differentiable function of distributed tensors.

    `in_placements` has an entry for each positional argument, which is resharded to it; and `out_placements` one for
    each result, which says how the ranks' results make up a tensor. None passes a value as it is, and a lone entry
    needs no list around it. The mesh is by default the first distributed argument's; with none, `fn` is just called.
    """
    inputs, outputs = _entries(in_placements), _entries(out_placements)

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with naming("local_map", args=list(args), in_placements=inputs):
            if len(args) != len(inputs):
                raise ValueError("in_placements needs an entry for each positional argument; None passes one as it is")
            home = mesh or next((x.process_mesh for x in args if isinstance(x, Tensor) and x.is_dist()), None)
            shards = [_piece(x, home, entry) for x, entry in zip(args, inputs, strict=True)]
        if home is None:
            return fn(*shards, **kwargs)
        # Ranks that hold different shards must not draw one dropout mask, and replicas must.
        axes = {
            a for p in inputs if p is not None for a, own in enumerate(per_axis(home, p)) if not own.is_replicated()
        }
        path = [home.get_rank_by_dim_and_process_id(axis, get_rank()) for axis in sorted(axes) if home.shape[axis] > 1]
        with salted(*path) if path else contextlib.nullcontext():
            result = fn(*shards, **kwargs)
        several = isinstance(result, tuple | list)
        results = list(result) if several else [result]
        with naming("local_map", results=results, out_placements=outputs):
            if len(results) != len(outputs):
                raise ValueError("out_placements needs an entry for each result; None passes one as it is")
            sources = [x for x, p in zip(shards, inputs, strict=True) if p is not None and x.requires_grad]
            results = _reaching_alike(results, outputs, sources, home)
            joined = [x if p is None else dtensor_from_local(x, home, p) for x, p in zip(results, outputs, strict=True)]
        return getattr(result, "_make", type(result))(joined) if several else joined[0]

    return mapped


def _reaching_alike(results: list[Any], outputs: list[Any], shards: list[Tensor], mesh: ProcessMesh) -> list[Any]:
    """`results`, each of which leads backward to every shard that it leads to on any rank. Communicates.

    A rank that leaves a piece unused, as a branch or an empty shard may, still owes zeros to its tensor's gradient.
    """
    if not shards or mesh.size == 1:
        return results
    own = np.zeros((len(results), len(shards)), bool)
    for row, result, placements in zip(own, results, outputs, strict=True):
        if placements is not None and isinstance(result, Tensor):
            row[:] = reaches(result, shards)
    subject = Piece(None, Tiling.of(mesh, own.shape), own.dtype)
    missing = all_reduce(own, tuple(mesh.process_ids), subject, "any") & ~own
    return [
        ops._depend(result, list(itertools.compress(shards, row))) if row.any() else result
        for result, row in zip(results, missing, strict=True)
    ]


def _entries(given: Any) -> list[Placements | None]:
    if given is None or isinstance(given, Mapping):
        return [given]
    if not isinstance(given, list | tuple):
        raise TypeError(f"local_map: placements must be a list, or a list of such lists; got {describe(given)}")
    return [given] if given and all(isinstance(entry, Placement) for entry in given) else list(given)


def _piece(value: Any, mesh: ProcessMesh | None, placements: Placements | None) -> Any:
    if placements is None:
        return value
    if mesh is None:
        return value.to_local() if isinstance(value, Tensor) else value
    if not isinstance(value, Tensor | np.ndarray):
        raise TypeError(f"only tensors and arrays can be placed; give None for {describe(value)}")
    return ops.reshard(value, mesh, placements).to_local()
