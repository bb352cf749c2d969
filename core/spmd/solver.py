"""From a rule and the operands' layouts to the layouts under which a kernel gives the right answer.

Each mesh axis makes one choice: split a factor, carry a partial sum through linear operands, or replicate.
The solver sees only global shapes and counts in integers, so every rank reaches the same answer.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shardwise.core.opdef.schema import Schema
from shardwise.core.spmd.factors import Dim, Factors, Scaled, Term, Window, declared_name, dims_of
from shardwise.core.tensor.dtypes import HALVES, is_float
from shardwise.core.tensor.meta import Meta, Spec
from shardwise.dist.layout.mesh import Axes, ProcessMesh
from shardwise.dist.layout.tiling import Layout, Tiling, ways


class Value(NamedTuple):
    """An operand or an output, in the rule's terms."""

    name: str
    meta: Meta
    dims: list[Dim]
    position: int | None  # in its list

    @property
    def factors(self) -> set[str]:
        return {dim.factor for dim in self.dims if dim}


class Choice(NamedTuple):
    """What one mesh axis does. With neither field set, it replicates."""

    splits: tuple[str, ...] = ()  # one factor, unless they are pinned
    carries: tuple[str, ...] = ()  # the parameters that stay or become Partial


class Strategy(NamedTuple):
    factor_axes: dict[str, Axes]
    tilings: list[Tiling]  # of the operands and then the outputs, with default shard offsets


class Problem:
    """One call of an op on a mesh.

    `multipliers` names the parameters that may scale a linear one by anything at all, infinity and zero included.
    """

    def __init__(
        self,
        rule: Factors,
        schema: Schema,
        mesh: ProcessMesh,
        operands: Sequence[tuple[str, Spec]],
        outputs: Sequence[tuple[str, Meta]],
        multipliers: Collection[str] = (),
    ) -> None:
        self.rule, self.mesh, self._multipliers = rule, mesh, multipliers
        self.layouts = [spec.layout for _, spec in operands]
        self._updated = {schema.names[position] for position in schema.updated}
        terms = rule._terms_for(schema)
        metas = [(name, spec.meta) for name, spec in operands] + list(outputs)
        positions = {name: itertools.count() for name in schema.lists}
        self.values = [
            _value(name, meta, terms[name], rule, next(positions[name]) if name in positions else None)
            for name, meta in metas
        ]
        self.operands, self.outputs = self.values[: len(operands)], self.values[len(operands) :]
        self.lengths = _factor_lengths(self.values)
        self._pinned = {
            factor: next(self._splits_of(factor))
            for factor in self._factors()
            if declared_name(factor) in {*rule.pinned, *rule.each} - {*rule.whole}
        }

    def solve(self) -> Strategy:
        """Fewest bytes moved, then least local work, then the fewest placements given up, earlier operands last."""
        strategies = [*map(self.strategy, itertools.product(*map(self._candidates, range(self.mesh.ndim))))]
        return min(strategies, key=self._cost) if len(strategies) > 1 else strategies[0]

    def strategy(self, choices: Sequence[Choice]) -> Strategy:
        factor_axes = {
            factor: self._ordered(factor, [axis for axis, choice in enumerate(choices) if factor in choice.splits])
            for factor in self.lengths
        }
        partial: list[list[int]] = [[] for _ in self.values]
        for axis, choice in enumerate(choices):
            partial_outputs = [self._is_partial(output, choice) for output in self.outputs]
            accumulators = [
                value for value in self.operands if value.name in self._updated and value.name in self.rule.added
            ]
            sums = (
                choice.carries or any(partial_outputs) or any(self._is_partial(value, choice) for value in accumulators)
            )
            partial_operands = [bool(sums) and s.name in (*choice.carries, *self.rule.added) for s in self.operands]
            for index, (value, layout) in enumerate(zip(self.operands, self.layouts, strict=True)):
                # Only the total of 16-bit terms is rounded, so no term shows whether that overflows.
                if value.name in self.rule.termwise and axis in layout.partial and value.meta.dtype not in HALVES:
                    partial_operands[index], partial_outputs = True, [True] * len(partial_outputs)
            for axes, is_partial in zip(partial, partial_operands + partial_outputs, strict=True):
                axes += [axis] * is_partial
        tilings = [
            Tiling.of(self.mesh, value.meta.shape, [factor_axes[dim.factor] if dim else () for dim in value.dims], axes)
            for value, axes in zip(self.values, partial, strict=True)
        ]
        return Strategy(factor_axes, tilings)

    def choices(self) -> list[Choice]:
        """All that the rule allows one axis to do, however the operands happen to lie."""
        splits = [Choice(splits=(f,)) for f in self._factors() if declared_name(f) not in self.rule.whole]
        return [Choice(), *(Choice(carries=group) for group in self.rule.linear), *splits]

    def _is_partial(self, value: Value, choice: Choice) -> bool:
        # Another entry's factors have nothing to do with this entry.
        splits = [
            f for f in choice.splits if value.position is None or "#" not in f or f.endswith(f"#{value.position}")
        ]
        return bool(choice.carries or (splits and value.factors.isdisjoint(splits)))

    def _candidates(self, axis: int) -> list[Choice]:
        if pinned := tuple(factor for factor, axes in self._pinned.items() if axis in axes):
            return [Choice(splits=pinned)]
        present = [
            dim and dim.factor
            for value, layout in zip(self.operands, self.layouts, strict=True)
            for dim, axes in zip(value.dims, layout.splits, strict=True)
            if axis in axes
        ]
        if not present:  # no split appears from nowhere, or replicated inputs would give a split result
            return [c for c in self.choices() if not c.splits and (not c.carries or self._can_carry(c.carries, axis))]
        # A split stays where an operand has it, if it can: a cheap move now would undo the placements further on.
        splits = [choice for choice in self.choices() if choice.splits and choice.splits[0] not in self._pinned]
        return [Choice(), *([choice for choice in splits if choice.splits[0] in present] or splits)]

    def _can_carry(self, group: Sequence[str], axis: int) -> bool:
        members = [
            (value, layout)
            for value, layout in zip(self.operands, self.layouts, strict=True)
            if value.name in (*group, *self.rule.added)
        ]
        # Converting the terms of a sum is not converting the sum: narrow integers wrap, and floats round.
        dtypes = {value.meta.dtype for value, layout in members if axis in layout.partial}
        if len(dtypes) != 1 or any(value.meta.dtype not in dtypes for value in self.outputs):
            return False
        # Nor do floats distribute: (3 - 1) / 0 is infinity, and 3 / 0 - 1 / 0 is NaN.
        others = {value.name for value in self.operands} - {value.name for value, _ in members}
        return not is_float(*dtypes) or others.isdisjoint(self._multipliers)

    def _factors(self) -> list[str]:
        return list(dict.fromkeys(dim.factor for value in self.operands for dim in value.dims if dim))

    def _splits_of(self, factor: str) -> Iterator[Axes]:
        for value, layout in zip(self.operands, self.layouts, strict=True):
            yield from (
                axes for dim, axes in zip(value.dims, layout.splits, strict=True) if dim and dim.factor == factor
            )

    def _ordered(self, factor: str, axes: list[int]) -> Axes:
        """Nest the axes as some operand already does, since another order would move it."""
        if len(axes) < 2:
            return tuple(axes)
        existing = (tuple(axis for axis in present if axis in axes) for present in self._splits_of(factor))
        kept = max(existing, key=len, default=())
        return (*kept, *(axis for axis in axes if axis not in kept))

    def _cost(self, strategy: Strategy) -> tuple[int, int, int, list[bool]]:
        traffic, given_up, changed = 0, 0, []
        for value, have, tiling in zip(self.operands, self.layouts, strategy.tilings, strict=False):
            want, nbytes = tiling.layout, value.meta.size * value.meta.dtype.itemsize
            traffic += nbytes * _traffic(have, want, self.mesh)
            if value.name in self._updated:
                traffic += nbytes * _traffic(want, have, self.mesh)
            given_up += sum(have.placement(axis) != want.placement(axis) for axis in have.split_axes + have.partial)
            changed.append((have.splits, have.partial) != (want.splits, want.partial))
        work = math.prod(
            -(-length // math.prod(self.mesh.shape[axis] for axis in strategy.factor_axes[factor]))
            for factor, length in self.lengths.items()
        )
        return traffic, work, given_up, changed


def _value(name: str, meta: Meta, term: Term, rule: Factors, position: int | None) -> Value:
    dims, unknown = dims_of(term, meta.shape), meta._unknown_dims
    for index, dim in enumerate(dims):
        if dim and position is not None and declared_name(dim.factor) in rule.each:
            dims[index] = dim = dim._replace(factor=f"{dim.factor}#{position}")
        if dim and index in unknown:
            dims[index] = Window(dim.factor, 0, 1)  # split along with the factor, but free of its length
    return Value(name, Meta(meta._known_shape, meta.dtype) if unknown else meta, dims, position)


def _traffic(have: Layout, want: Layout, mesh: ProcessMesh) -> int:
    """About how much of a tensor one rank sends, in parts of `mesh.size ** 2`."""
    held = mesh.size // ways(have, have.split_axes)
    sent = 0
    for axis, size in enumerate(mesh.shape):
        exchanged = held * (size - 1) * (mesh.size // size)  # all but this rank's own share
        old, new = have.dim_split_by(axis), want.dim_split_by(axis)
        if axis in have.partial and axis not in want.partial:
            sent += exchanged * (2 if new is None else 1)
        elif old is not None and new is None:
            sent += exchanged * size
        elif old is not None and (old != new or have.splits[old].index(axis) != want.splits[old].index(axis)):
            sent += exchanged
    return sent


def _factor_lengths(values: Sequence[Value]) -> dict[str, int]:
    """Each factor's length. Dimensions that broadcast against it lose their factor."""
    spans = [
        (value, index, dim, value.meta.shape[index] // dim.scale)
        for value in values
        for index, dim in enumerate(value.dims)
        if isinstance(dim, Scaled)
    ]
    lengths: dict[str, int] = {}
    for _, _, dim, length in spans:
        if lengths.get(dim.factor, 1) == 1:
            lengths[dim.factor] = length
    for value, index, dim, length in spans:
        if length == 1 != lengths[dim.factor]:
            value.dims[index] = None
        elif value.meta.shape[index] != lengths[dim.factor] * dim.scale:
            raise ValueError(
                f"its rule gives the factor {dim.factor!r} two lengths, {lengths[dim.factor]} and {length}"
            )
    return lengths
