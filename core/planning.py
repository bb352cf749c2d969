"""What happens on a miss in the plan cache: infer the outputs, choose a kernel and layouts, and bind them to cuts."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from shardwise.core._dispatch import Binding, Plan
from shardwise.core._pool import SMALLEST_POOLED
from shardwise.core._tensor import Tensor
from shardwise.core.dtypes import get_default_dtype
from shardwise.core.factors import Dim, Factors, Scaled
from shardwise.core.kernel import Kernel
from shardwise.core.meta import Meta, Spec
from shardwise.core.schema import Kind, Schema
from shardwise.core.solver import Problem, Strategy
from shardwise.dist import planner
from shardwise.dist.layout import Cuts, Edges, Layout, Tiling, default_edges
from shardwise.dist.mesh import ProcessMesh, same_grid
from shardwise.dist.world import get_rank, get_world_size


class Call:
    """One call of an op, reduced to what every rank knows about it."""

    def __init__(self, schema: Schema, infer: Callable[..., Any], values: Sequence[Any]) -> None:
        schema.check_types(values)
        self.schema = schema
        self.operands = _operand_specs(list(schema.operands(values)))
        self.mesh = common_mesh([spec.layout for _, spec in self.operands])
        self.arguments = schema.replace_operands(values, [spec.meta for _, spec in self.operands])
        self.outputs, self.lengths = schema.spread(schema.call(infer, self.arguments))
        for name, meta in self.outputs:
            if not isinstance(meta, Meta):
                raise TypeError(f"its infer-meta returned {meta!r} for {name}, not a Meta")
        self.updated = {schema.names[position] for position in schema.updated}
        self._check_updates()

    def _check_updates(self) -> None:
        varies = any(spec.layout.per_rank for _, spec in self.operands)
        some_ranks = self.mesh is not None and self.mesh.size < get_world_size()
        for name, spec in self.operands:
            if name in self.updated and spec.layout.mesh is None:
                if some_ranks:
                    raise ValueError(f"only the ranks of {self.mesh} would update {name}; place it on that mesh")
                if varies and not spec.layout.per_rank:
                    raise ValueError(f"{name} is the same on all ranks, but per-rank operands would update it")


def common_mesh(layouts: Sequence[Layout]) -> ProcessMesh | None:
    """The first operand's mesh, once the others are known to agree with it."""
    meshes = [layout.mesh for layout in layouts if layout.mesh is not None]
    for other in meshes[1:]:
        if not same_grid(meshes[0], other):
            raise ValueError(f"the operands are on different meshes, {meshes[0]} and {other}; reshard one of them")
    if meshes and any(layout.per_rank for layout in layouts):
        raise ValueError("a per-rank tensor cannot meet a distributed one; join its pieces with dtensor_from_local")
    return meshes[0] if meshes else None


def make_plan(call: Call, kernel: Kernel, rule: Factors | None) -> Plan:
    """Without a rule, every operand is replicated."""
    if call.mesh is None or rule is None:
        per_rank = any(spec.layout.per_rank for _, spec in call.operands)
        shapes = [described.shape for _, described in call.operands + call.outputs]
        tilings = [Tiling.of(call.mesh, shape, per_rank=per_rank) for shape in shapes]
        binder = _Binder(call, kernel, tilings, [], {})
    else:
        problem = Problem(rule, call.schema, call.mesh, call.operands, call.outputs)
        strategy = problem.solve()
        binder = _Binder(
            call, kernel, strategy.tilings, [slot.dims for slot in problem.slots], _anchors(problem, strategy)
        )
    layouts = binder.layouts[len(call.operands) :]
    specs = tuple(Spec(layout, meta.shape, meta.dtype) for layout, (_, meta) in zip(layouts, call.outputs, strict=True))
    combine = rule.combine if rule else "sum"
    reductions = tuple(
        combine if spec.layout.partial and (combine != "sum" or not spec.shape) else None for spec in specs
    )
    return Plan(
        kernel=kernel,
        operand_specs=tuple(spec for _, spec in call.operands),
        output_specs=specs,
        lengths=call.lengths,
        reductions=reductions if any(reductions) else None,
        bind=binder.bind,
    )


class _Anchor(NamedTuple):
    """Where a split factor gets its cuts: from an operand that is already split that way, so that it need not move."""

    edges: Edges  # unless a ragged operand supplies them at run time
    operand: int | None = None
    dim: int = 0
    scale: int = 1

    def edges_for(self, cuts: Sequence[Cuts] | None) -> Edges:
        if self.operand is None or cuts is None:
            return self.edges
        return _divided((cuts[self.operand] or ())[self.dim] or (), self.scale) or self.edges


def _anchors(problem: Problem, strategy: Strategy) -> dict[str, _Anchor]:
    anchors = {}
    for factor, axes in strategy.factor_axes.items():
        sizes = tuple(problem.mesh.shape[axis] for axis in axes)
        default = default_edges(problem.lengths[factor], sizes)
        candidates = [
            _Anchor(default, operand, index, dim.scale)
            if layout.ragged[index]
            else _Anchor(_divided(default_edges(slot.meta.shape[index], sizes), dim.scale) or default)
            for operand, (slot, layout) in enumerate(zip(problem.operands, problem.layouts, strict=True))
            for index, dim in enumerate(slot.dims)
            if isinstance(dim, Scaled) and dim.factor == factor and layout.splits[index] == axes
        ]
        if axes:
            # Between ragged and regular operands one must move, and the regular cuts are the balanced ones.
            anchors[factor] = min(candidates, key=lambda anchor: anchor.operand is not None, default=_Anchor(default))
    return anchors


def _divided(edges: Edges, scale: int) -> Edges | None:
    return None if any(edge % scale for edge in edges) else tuple(edge // scale for edge in edges)


class _Binder:
    """The half of a plan that depends on cuts, which may change from call to call without a miss."""

    def __init__(
        self, call: Call, kernel: Kernel, tilings: list[Tiling], dims: list[list[Dim]], anchors: dict[str, _Anchor]
    ) -> None:
        self._specs = [spec for _, spec in call.operands]
        self._names = [name for name, _ in call.operands + call.outputs]
        self._itemsizes = [described.dtype.itemsize for _, described in call.operands + call.outputs]
        self._updated, self._anchors, self._rank = call.updated, anchors, get_rank()
        self._lists = {p.name for p in call.schema.parameters if p.kind is Kind.LIST}
        self._lists |= {name for name, n in zip(call.schema.outputs, call.lengths or (), strict=False) if n is not None}
        self._wants_boxes = kernel.wants_boxes
        self._shapes = [tiling.shape for tiling in tilings]
        self._ragged_dims = [self._only_ragged(*pair) for pair in zip(tilings, dims, strict=False)] or [[]] * len(
            tilings
        )
        self.layouts = [
            Layout(t.layout.mesh, t.layout.splits, t.layout.partial, tuple(map(bool, ragged))) if ragged else t.layout
            for t, ragged in zip(tilings, self._ragged_dims, strict=True)
        ]

    def _only_ragged(self, tiling: Tiling, dims: list[Dim]) -> list[Dim]:
        """`dims`, with None where the default cuts are certain; empty if they all are."""
        ragged: list[Dim] = []
        for index, dim in enumerate(dims):
            anchor = self._anchors.get(dim.factor) if dim else None
            regular = (
                not dim
                or not anchor
                or (anchor.operand is None and dim.edges(anchor.edges, tiling.shape[index]) == tiling.edges(index))
            )
            ragged.append(None if regular else dim)
        return ragged if any(ragged) else []

    def bind(self, cuts: tuple[Cuts, ...] | None) -> Binding:
        edges = {factor: anchor.edges_for(cuts) for factor, anchor in self._anchors.items()}
        tilings = [
            Tiling(
                layout,
                shape,
                tuple(d and d.edges(edges[d.factor], n) for d, n in zip(dims, shape, strict=False)) or None,
            )
            for layout, shape, dims in zip(self.layouts, self._shapes, self._ragged_dims, strict=True)
        ]
        count = len(self._specs)
        moves = tuple(
            self._move(name, Tiling(spec.layout, spec.shape, present), target)
            for name, spec, present, target in zip(
                self._names, self._specs, cuts or [None] * count, tilings, strict=False
            )
        )
        boxes = [box for tiling in tilings if (box := tiling.box_of(self._rank)) is not None]
        sizes = (math.prod(box.shape) * itemsize for box, itemsize in zip(boxes, self._itemsizes, strict=False))
        return Binding(
            cuts=cuts,
            moves=moves if any(moves) else None,
            output_cuts=tuple(tiling.cuts for tiling in tilings[count:]),
            local_shapes=tuple(box.shape for box in boxes[count:]) if len(boxes) == len(tilings) else None,
            boxes=self._by_name(boxes) if self._wants_boxes else None,
            large=max(sizes, default=0) >= SMALLEST_POOLED,
        )

    def _move(self, name: str, source: Tiling, target: Tiling) -> tuple[Tiling, bool] | None:
        steps = () if source == target else planner.plan(source, target)
        if not steps:
            return None
        return target, name not in self._updated and any(step.communicates for step in steps)

    def _by_name(self, boxes: Sequence[Any]) -> SimpleNamespace:
        named: dict[str, Any] = {name: [] for name in self._lists}
        for name, box in zip(self._names, boxes, strict=False):
            named[name] = [*named[name], box] if name in self._lists else box
        return SimpleNamespace(**named)


def _operand_specs(operands: list[tuple[str, Any]]) -> list[tuple[str, Spec]]:
    """A Python number takes the dtype of the tensors beside it where it can, as in NumPy."""
    dtypes = [value.dtype for _, value in operands if isinstance(value, Tensor)]

    def spec(value: Any) -> Spec:
        if isinstance(value, Tensor):
            return value._spec
        alone = get_default_dtype() if isinstance(value, float) else np.dtype(type(value))
        return Spec(Tiling.of(None, ()).layout, (), np.result_type(*dtypes, type(value)()) if dtypes else alone)

    return [(name, spec(value)) for name, value in operands]
