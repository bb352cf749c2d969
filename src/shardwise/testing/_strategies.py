"""Forcing every strategy that a rule allows, whether or not the solver would ever choose it."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from shardwise.core.spmd.factors import Factors, declared_name
from shardwise.core.spmd.solver import Choice, Problem
from shardwise.dist.layout.tiling import Array, DimOffsets, Shape, Tiling, default_offsets, ways
from shardwise.dist.reshard.joining import joined
from shardwise.testing._case import require_close, under
from shardwise.testing._kernels import KernelCall
from shardwise.testing._shards import describe_layouts, ragged_offsets, replicas, scattered, simulated_mesh

# Smallest first. An axis of 6 leaves shards of most samples empty.
_MESHES = [(2,), (3,), (6,), (2, 3), (2, 2, 2)]


def check_strategies(run: KernelCall, rule: Factors, expected: list[Array], meshes: Sequence[Shape] = _MESHES) -> int:
    """Returns how many were tried."""
    rng, tried = np.random.default_rng(0), 0
    for shape in meshes:
        problem = Problem(rule, run.op.schema, simulated_mesh(*shape), run.call.operands, run.call.outputs)
        for choices in _combinations(problem):
            # On one axis both even and ragged shards are tried; on more, one kind at random.
            for ragged in (False, True) if len(shape) == 1 else (rng.random() < 0.5,):
                _check(run, problem, _tilings(problem, choices, ragged, rng), expected, rng)
                tried += 1
    return tried


def split_factors(run: KernelCall, rule: Factors) -> set[str]:
    """The factors of which some strategy gives two ranks a share. One that is absent, or has length 1, is not."""
    problem = Problem(rule, run.op.schema, simulated_mesh(2), run.call.operands, run.call.outputs)
    return {declared_name(f) for choice in problem.choices() for f in choice.splits if problem.lengths[f] > 1}


def splittable_factors(rule: Factors) -> set[str]:
    """The factors along which the rule lets an operand be split."""
    named = {dim if isinstance(dim, str) else dim.factor for term in rule.inputs for dim in term}
    return named - {"_", "*", *rule.whole}


def _combinations(problem: Problem) -> Iterator[Sequence[Choice]]:
    # The solver carries a partial sum only where no conversion comes between its terms and the result.
    able = {s.name for s in problem.operands if all(s.meta.dtype == out.meta.dtype for out in problem.outputs)}
    choices = [choice for choice in problem.choices() if not choice.carries or able & {*choice.carries}]
    if len(set(problem.mesh.shape)) > 1:
        return itertools.product(choices, repeat=problem.mesh.ndim)
    # Axes of one size give kernels the same local shards in whatever order they come.
    return itertools.combinations_with_replacement(choices, problem.mesh.ndim)


def _tilings(problem: Problem, choices: Sequence[Choice], ragged: bool, rng: np.random.Generator) -> list[Tiling]:
    strategy = problem.strategy(choices)
    layout = strategy.tilings[0].layout
    dim_offsets: dict[str, DimOffsets] = {
        factor: ragged_offsets(problem.lengths[factor], ways(layout, axes), rng)
        if ragged
        else default_offsets(problem.lengths[factor], layout.sizes(axes))
        for factor, axes in strategy.factor_axes.items()
    }
    return [
        Tiling.of(
            problem.mesh,
            tiling.shape,
            tiling.layout.splits,
            tiling.layout.partial,
            [
                dim and dim.dim_offsets(dim_offsets[dim.factor], length)
                for dim, length in zip(value.dims, tiling.shape, strict=True)
            ],
        )
        for value, tiling in zip(problem.values, strategy.tilings, strict=True)
    ]


def _check(
    run: KernelCall, problem: Problem, tilings: list[Tiling], expected: list[Array], rng: np.random.Generator
) -> None:
    result_dtypes = {result.dtype for result in expected}
    shards = [
        scattered(whole, tiling, rng, mixed={spec.dtype} == result_dtypes)
        for whole, tiling, (_, spec) in zip(run.inputs, tilings, run.call.operands, strict=False)
    ]
    placed = describe_layouts(run.names, tilings)
    with under(f"on a mesh of shape {problem.mesh.shape}, {problem.rule} allows{placed}"):
        local = {
            here: run.run([shard[here] for shard in shards], [tiling.box(here) for tiling in tilings])
            for here in np.ndindex(problem.mesh.shape)
        }
        for number, index in enumerate(run.results):
            found, tiling = {here: results[number] for here, results in local.items()}, tilings[index]
            if index >= len(run.inputs) and run.call.outputs[index - len(run.inputs)][1]._unknown_dims:
                tiling = joined(dict(enumerate(array.shape for array in found.values())), tiling.layout)
            for replica in replicas(found, tiling, problem.rule.combine):
                require_close("its rule is wrong", run.names[index], replica, expected[number])
