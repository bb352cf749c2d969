"""The part of a plan that depends on shard offsets, which may change between calls without a miss in the cache."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from shardwise.core.dispatch._dispatch import LocalPlan
from shardwise.core.spmd.factors import Dim, Scaled, declared_name
from shardwise.core.spmd.solver import Problem, Strategy
from shardwise.core.tensor._pool import SMALLEST_POOLED
from shardwise.core.tensor.meta import Spec
from shardwise.dist.layout.tiling import Box, DimOffsets, Offsets, Tiling, default_offsets
from shardwise.dist.reshard.planner import plan_reshard
from shardwise.dist.runtime.world import get_rank


class OffsetSource(NamedTuple):
    """Where a split factor gets its shard offsets: from an operand that is split that way, and so can stay as it is."""

    dim_offsets: DimOffsets  # unless a ragged operand supplies them at run time
    operand: int | None = None
    dim: int = 0
    scale: int = 1

    def offsets_for(self, offsets: Sequence[Any]) -> DimOffsets:
        if self.operand is None:
            return self.dim_offsets
        return _divided(offsets[self.operand][self.dim], self.scale) or self.dim_offsets


def offset_sources(problem: Problem, strategy: Strategy) -> dict[str, OffsetSource]:
    """One for each factor that is split."""
    sources = {}
    for factor, axes in strategy.factor_axes.items():
        if axes:
            sizes = tuple(problem.mesh.shape[axis] for axis in axes)
            default = default_offsets(problem.lengths[factor], sizes)
            candidates = [
                OffsetSource(default, operand, index, dim.scale)
                if layout.ragged[index]
                else OffsetSource(_divided(default_offsets(each.meta.shape[index], sizes), dim.scale) or default)
                for operand, (each, layout) in enumerate(zip(problem.operands, problem.layouts, strict=True))
                for index, dim in enumerate(each.dims)
                if isinstance(dim, Scaled) and dim.factor == factor and layout.splits[index] == axes
            ]
            if declared_name(factor) in problem.rule.pinned:
                candidates = candidates[:1]
            # Of a ragged and a regular operand one must be resharded, and the regular offsets are the balanced ones.
            sources[factor] = min(candidates, key=lambda each: each.operand is not None, default=OffsetSource(default))
    return sources


class LocalOperand(NamedTuple):
    offsets: Offsets
    box: Box | None
    reshard: tuple[Tiling, bool] | None  # where an operand must go first, and whether to remember the copy
    large: bool


class OperandPlan:
    """Where the kernel needs one operand, or leaves one output."""

    def __init__(
        self,
        name: str,
        wanted: Spec,
        dims: Sequence[Dim],
        sources: Mapping[str, OffsetSource],
        given: Spec | None,
        is_updated: bool,
    ) -> None:
        """`wanted` has the default offsets. `given` is how an operand arrives, and None for an output."""
        self.name, self._given, self._is_updated = name, given, is_updated
        self._rank, self._ragged = get_rank(), []
        tiling = wanted.tiling
        for index, dim in enumerate(dims):
            if dim and (source := sources.get(dim.factor)):
                dim_offsets = dim.dim_offsets(source.dim_offsets, wanted.shape[index])
                if source.operand is not None or dim_offsets != tiling.dim_offsets(index):
                    self._ragged.append((index, dim, source))
                    tiling = tiling.with_dim(index, tiling.layout.splits[index], dim_offsets)
        self.spec = Spec(tiling.layout, wanted.shape, wanted.dtype, wanted.device)
        varies = any(source.operand is not None for *_, source in self._ragged) or (given and any(given.layout.ragged))
        self._constant = None if varies else _local(self.spec, tiling.offsets, given, None, is_updated, self._rank)

    def localize(self, all_offsets: Sequence[Offsets], own_offsets: Offsets) -> LocalOperand:
        if self._constant:
            return self._constant
        offsets: list[DimOffsets | None] = [None] * len(self.spec.shape)
        for index, dim, source in self._ragged:
            offsets[index] = dim.dim_offsets(source.offsets_for(all_offsets), self.spec.shape[index])
        wanted = tuple(offsets) if self._ragged else None
        return _local(self.spec, wanted, self._given, own_offsets, self._is_updated, self._rank)


@lru_cache(maxsize=256)  # the ops of one MoE layer all meet the same new offsets
def _local(
    spec: Spec, offsets: Offsets, given: Spec | None, given_offsets: Offsets, is_updated: bool, rank: int
) -> LocalOperand:
    target = Tiling(spec.layout, spec.shape, offsets)
    box, reshard = target.box_of(rank), None
    if given and (given.layout is not target.layout or given_offsets != offsets):
        steps = plan_reshard(Tiling(given.layout, given.shape, given_offsets), target)
        reshard = (target, not is_updated and any(step.communicates for step in steps)) if steps else None
    large = box is not None and math.prod(box.shape) * spec.dtype.itemsize >= SMALLEST_POOLED
    return LocalOperand(offsets, box, reshard, large)


def localize(
    operands: Sequence[OperandPlan],
    outputs: Sequence[OperandPlan],
    lists: Collection[str] | None,
    offsets: tuple[Offsets, ...] | None,
) -> LocalPlan:
    """`lists` names the parameters and outputs that are lists, or is None if the kernel asks for no boxes."""
    present = offsets or (None,) * len(operands)
    inputs = [plan.localize(present, own) for plan, own in zip(operands, present, strict=True)]
    results = [plan.localize(present, None) for plan in outputs]
    reshards = tuple([local.reshard for local in inputs])
    boxes = None
    if lists is not None:
        boxes = boxes_by_name([plan.name for plan in (*operands, *outputs)], [x.box for x in inputs + results], lists)
    return LocalPlan(
        offsets=offsets,
        reshards=reshards if any(reshards) else None,
        output_offsets=tuple([local.offsets for local in results]),
        output_shapes=tuple([local.box.shape for local in results if local.box]) if inputs[0].box else None,
        boxes=boxes,
        large=any([local.large for local in inputs + results]),  # noqa: C419  (a list is faster)
    )


def boxes_by_name(names: Sequence[str], boxes: Sequence[Box | None], lists: Collection[str]) -> SimpleNamespace:
    named: dict[str, Any] = {name: [] for name in lists}
    for name, box in zip(names, boxes, strict=True):
        named[name] = [*named[name], box] if name in lists else box
    return SimpleNamespace(**named)


def _divided(dim_offsets: DimOffsets, scale: int) -> DimOffsets | None:
    if scale == 1:
        return dim_offsets
    return None if any(offset % scale for offset in dim_offsets) else tuple(offset // scale for offset in dim_offsets)
