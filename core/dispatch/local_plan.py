"""The half of a plan that depends on cuts, which may change from call to call without a miss in the cache."""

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
    """Where a split factor gets its cuts: from an operand that is already split that way, so that it need not move."""

    dim_offsets: DimOffsets  # unless a ragged operand supplies them at run time
    operand: int | None = None
    dim: int = 0
    scale: int = 1

    def offsets_for(self, offsets: Sequence[Any]) -> DimOffsets:
        if self.operand is None:
            return self.dim_offsets
        return _divided(offsets[self.operand][self.dim], self.scale) or self.dim_offsets


def offset_sources(problem: Problem, strategy: Strategy) -> dict[str, OffsetSource]:
    anchors = {}
    for factor, axes in strategy.factor_axes.items():
        if axes:
            sizes = tuple(problem.mesh.shape[axis] for axis in axes)
            default = default_offsets(problem.lengths[factor], sizes)
            candidates = [
                OffsetSource(default, operand, index, dim.scale)
                if layout.ragged[index]
                else OffsetSource(_divided(default_offsets(slot.meta.shape[index], sizes), dim.scale) or default)
                for operand, (slot, layout) in enumerate(zip(problem.operands, problem.layouts, strict=True))
                for index, dim in enumerate(slot.dims)
                if isinstance(dim, Scaled) and dim.factor == factor and layout.splits[index] == axes
            ]
            if declared_name(factor) in problem.rule.pinned:
                candidates = candidates[:1]
            # Between ragged and regular operands one must move, and the regular cuts are the balanced ones.
            anchors[factor] = min(
                candidates, key=lambda anchor: anchor.operand is not None, default=OffsetSource(default)
            )
    return anchors


class Placed(NamedTuple):
    offsets: Offsets
    box: Box | None
    move: tuple[Tiling, bool] | None  # where an operand must go first, and whether to remember the copy
    large: bool


class Place:
    """Where the kernel needs one operand, or leaves one output."""

    def __init__(
        self,
        name: str,
        wanted: Spec,
        dims: Sequence[Dim],
        anchors: Mapping[str, OffsetSource],
        source: Spec | None,
        is_updated: bool,
    ) -> None:
        """`wanted` has default cuts; `source` is how an operand arrives."""
        self.name, self._source, self._is_updated = name, source, is_updated
        self._rank, self._ragged = get_rank(), []
        tiling = wanted.tiling
        for index, dim in enumerate(dims):
            if dim and (anchor := anchors.get(dim.factor)):
                dim_offsets = dim.dim_offsets(anchor.dim_offsets, wanted.shape[index])
                if anchor.operand is not None or dim_offsets != tiling.dim_offsets(index):
                    self._ragged.append((index, dim, anchor))
                    tiling = tiling.with_dim(index, tiling.layout.splits[index], dim_offsets)
        self.spec = Spec(tiling.layout, wanted.shape, wanted.dtype, wanted.device)
        varies = any(anchor.operand is not None for *_, anchor in self._ragged) or (
            source and any(source.layout.ragged)
        )
        self._constant = None if varies else _placed(self.spec, tiling.offsets, source, None, is_updated, self._rank)

    def bind(self, all_offsets: Sequence[Offsets], own_offsets: Offsets) -> Placed:
        if self._constant:
            return self._constant
        offsets: list[DimOffsets | None] = [None] * len(self.spec.shape)
        for index, dim, anchor in self._ragged:
            offsets[index] = dim.dim_offsets(anchor.offsets_for(all_offsets), self.spec.shape[index])
        wanted = tuple(offsets) if self._ragged else None
        return _placed(self.spec, wanted, self._source, own_offsets, self._is_updated, self._rank)


@lru_cache(maxsize=256)  # the ops of one MoE layer all meet the same new cuts
def _placed(
    spec: Spec, offsets: Offsets, source: Spec | None, own_offsets: Offsets, is_updated: bool, rank: int
) -> Placed:
    target = Tiling(spec.layout, spec.shape, offsets)
    box, move = target.box_of(rank), None
    if source and (source.layout is not target.layout or own_offsets != offsets):
        steps = plan_reshard(Tiling(source.layout, source.shape, own_offsets), target)
        move = (target, not is_updated and any(step.communicates for step in steps)) if steps else None
    large = box is not None and math.prod(box.shape) * spec.dtype.itemsize >= SMALLEST_POOLED
    return Placed(offsets, box, move, large)


def bind(
    operands: Sequence[Place],
    outputs: Sequence[Place],
    lists: Collection[str] | None,
    offsets: tuple[Offsets, ...] | None,
) -> LocalPlan:
    """`lists` names the parameters and outputs that are lists, or is None if the kernel asks for no boxes."""
    present = offsets or (None,) * len(operands)
    inputs = [place.bind(present, own) for place, own in zip(operands, present, strict=True)]
    results = [place.bind(present, None) for place in outputs]
    moves = tuple([placed.move for placed in inputs])
    boxes = None
    if lists is not None:
        boxes = boxes_by_name([place.name for place in (*operands, *outputs)], [p.box for p in inputs + results], lists)
    return LocalPlan(
        offsets=offsets,
        moves=moves if any(moves) else None,
        output_offsets=tuple([placed.offsets for placed in results]),
        local_shapes=tuple([placed.box.shape for placed in results if placed.box]) if inputs[0].box else None,
        boxes=boxes,
        large=any([placed.large for placed in inputs + results]),  # noqa: C419  (a list is faster)
    )


def boxes_by_name(names: Sequence[str], boxes: Sequence[Box | None], lists: Collection[str]) -> SimpleNamespace:
    named: dict[str, Any] = {name: [] for name in lists}
    for name, box in zip(names, boxes, strict=True):
        named[name] = [*named[name], box] if name in lists else box
    return SimpleNamespace(**named)


def _divided(dim_offsets: DimOffsets, scale: int) -> DimOffsets | None:
    if scale == 1:
        return dim_offsets
    return None if any(edge % scale for edge in dim_offsets) else tuple(edge // scale for edge in dim_offsets)
