"""The op as users call it, forward and backward, with its operands placed at random on simulated ranks."""

import functools
from typing import Any

import numpy as np

from shardwise.core import Tensor, from_piece, piece_of, piece_on
from shardwise.core.autograd._tape import grad
from shardwise.dist import Array, Partial, Piece, ProcessMesh, Shard, Tiling, coordinate_of, get_rank, next_leaf, ways
from shardwise.dist.layout.placements import Replicate
from shardwise.dist.layout.tiling import Shape
from shardwise.testing._case import Case, Fault, require_close, under
from shardwise.testing._gradients import projection, recorded_call, variables_of, weighted
from shardwise.testing._shards import describe_layouts, ragged_offsets, scattered, simulated_mesh
from shardwise.testing._simulation import simulate

_RANDOM_TRIALS: dict[Shape, int] = {(3,): 3, (2, 2): 2, (2, 2, 2): 1}


def check_layouts(case: Case, expected: dict[str, Array], random_trials: dict[Shape, int] = _RANDOM_TRIALS) -> int:
    """Returns how many layouts were tried."""
    rng, mesh = np.random.default_rng(0), simulated_mesh(2)
    # First each dimension of the first operand in turn, with all that can be split alike; then anything at all.
    ndim = max((x.ndim for x in case.operands[:1] if isinstance(x, np.ndarray)), default=0)
    trials = [(mesh, [_split_like(x, dim, mesh) for x in case.operands]) for dim in range(ndim)]
    for shape, count in random_trials.items():
        mesh = simulated_mesh(*shape)
        trials += [(mesh, [_random_tiling(x, mesh, rng) for x in case.operands]) for _ in range(count)]
    for mesh, tilings in trials:
        shards = [tiling and scattered(x, tiling, rng) for x, tiling in zip(case.operands, tilings, strict=True)]
        with under(f"on a mesh of shape {mesh.shape}, with{describe_layouts(case.names, tilings)}"):
            simulate(mesh.size, functools.partial(_as_rank, case, mesh, tilings, shards, expected))
    return len(trials)


def _as_rank(case: Case, mesh: ProcessMesh, tilings: list[Any], shards: list[Any], expected: dict[str, Array]) -> None:
    here, operands = coordinate_of(mesh, get_rank()), case.plain()
    for index, (tiling, by_coordinate) in enumerate(zip(tilings, shards, strict=True)):
        if tiling:
            piece = Piece(by_coordinate[here], tiling, by_coordinate[here].dtype, next_leaf(mesh))
            operands[index] = from_piece(piece_on(piece, case.draw.device))
    for what, found in outcome(case, operands).items():
        require_close("its result depends on the layout", what, found, expected[what])


def outcome(case: Case, operands: list[Any]) -> dict[str, Array]:
    """The global values of the results and of the gradients."""
    variables = variables_of(case)
    leaves: list[Tensor] = [operands[index].requires_grad_() for index in variables]
    updated = [case.op.schema.names[position] for position in case.op.schema.updated]
    read = [(n, x) for n, x in zip(case.names, operands, strict=True) if isinstance(x, Tensor) and n not in updated]
    before = [_local_bytes(x) for _, x in read]
    results = recorded_call(case, operands) if leaves else case.call(operands)
    for (name, x), content in zip(read, before, strict=True):
        if _local_bytes(x) != content:
            raise Fault("it modifies an input", f"{name} has changed")
    found = {f"result {index}": result.numpy() for index, result in enumerate(results)}
    if leaves and (weights := projection(results, leaves[0].dtype)):
        for index, gradient in zip(variables, grad(weighted(results, weights), leaves), strict=True):
            found[f"the gradient of {case.names[index]} (operand {index})"] = gradient.numpy()
    return found


def _local_bytes(x: Tensor) -> bytes:
    array = piece_of(x).array
    return b"" if array is None else array.tobytes()


def _split_like(operand: Any, dim: int, mesh: ProcessMesh) -> Tiling | None:
    if not isinstance(operand, np.ndarray):
        return None
    return Tiling.placed(mesh, operand.shape, [Shard(dim) if dim < operand.ndim else Replicate()], operand.dtype)


def _random_tiling(operand: Any, mesh: ProcessMesh, rng: np.random.Generator) -> Tiling | None:
    if not isinstance(operand, np.ndarray):
        return None
    options = [Replicate(), *map(Shard, range(operand.ndim)), *[Partial()] * (operand.dtype.kind == "f")]
    placements = [options[rng.integers(len(options))] for _ in range(mesh.ndim)]
    tiling = Tiling.placed(mesh, operand.shape, placements, operand.dtype)
    for dim, axes in enumerate(tiling.layout.splits):
        if axes and rng.random() < 0.4:
            tiling = tiling.with_dim(dim, axes, ragged_offsets(operand.shape[dim], ways(tiling.layout, axes), rng))
    return tiling
