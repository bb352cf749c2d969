"""What happens on a miss in the plan cache: infer the outputs, and choose the layouts under which to run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.core._dispatch import Plan
from shardwise.core._tensor import Tensor
from shardwise.core.binding import Anchor, Place, anchors_of, bind
from shardwise.core.dtypes import INTEGERS, as_dtype, get_default_dtype
from shardwise.core.factors import Dim, Factors
from shardwise.core.kernel import Kernel
from shardwise.core.meta import Meta, Spec
from shardwise.core.schema import Kind, Schema
from shardwise.core.solver import Problem, Strategy
from shardwise.dist.layout import Layout, Tiling
from shardwise.dist.mesh import ProcessMesh, same_grid
from shardwise.dist.world import get_world_size

_NARROW_INTEGERS = [dtype for dtype in INTEGERS if dtype.itemsize < 8]


class Call:
    """One call of an op, reduced to what every rank knows about it."""

    def __init__(self, schema: Schema, infer: Callable[..., Any], values: Sequence[Any]) -> None:
        schema.check_types(values)
        self.schema = schema
        self.operands = _operand_specs(list(schema.operands(values)))
        self.mesh = common_mesh([spec.layout for _, spec in self.operands])
        self._infer(infer, values)
        self._widen_integers(infer, values)
        for name, meta in self.outputs:
            if not isinstance(meta, Meta):
                raise TypeError(f"its infer-meta returned {meta!r} for {name}, not a Meta")
        self.updated = {schema.names[position] for position in schema.updated}
        self.lists = {parameter.name for parameter in schema.parameters if parameter.kind is Kind.LIST}
        self.lists |= {name for name, n in zip(schema.outputs, self.lengths or (), strict=False) if n is not None}
        self._check_updates()

    def _infer(self, infer: Callable[..., Any], values: Sequence[Any]) -> None:
        self.arguments = self.schema.replace_operands(values, [spec.meta for _, spec in self.operands])
        self.outputs, self.lengths = self.schema.spread(self.schema.call(infer, self.arguments))

    def _widen_integers(self, infer: Callable[..., Any], values: Sequence[Any]) -> None:
        """A Python integer need not fit the tensors' dtype if the result does not depend on it: `uint8s / 256`."""
        narrow, outputs = self.operands, self.outputs
        self.operands = [
            (
                name,
                Spec(spec.layout, (), as_dtype(int)) if type(value) is int and spec.dtype in _NARROW_INTEGERS else spec,
            )
            for (name, spec), (_, value) in zip(narrow, self.schema.operands(values), strict=True)
        ]
        if self.operands != narrow:
            self._infer(infer, values)
            if self.outputs != outputs:
                self.operands = narrow
                self._infer(infer, values)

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
        tilings = [Tiling.of(call.mesh, value.shape, per_rank=per_rank) for _, value in call.operands + call.outputs]
        return _plan_under(call, kernel, tilings, [[] for _ in tilings], {}, "sum")
    problem = Problem(rule, call.schema, call.mesh, call.operands, call.outputs)
    return plan_for(call, kernel, problem, problem.solve())


def plan_for(call: Call, kernel: Kernel, problem: Problem, strategy: Strategy) -> Plan:
    dims = [slot.dims for slot in problem.slots]
    return _plan_under(call, kernel, strategy.tilings, dims, anchors_of(problem, strategy), problem.rule.combine)


def _plan_under(
    call: Call, kernel: Kernel, tilings: list[Tiling], dims: list[list[Dim]], anchors: dict[str, Anchor], combine: str
) -> Plan:
    places = [
        Place(
            name,
            Spec(tiling.layout, value.shape, value.dtype),
            own_dims,
            anchors,
            source=value if isinstance(value, Spec) else None,
            is_updated=name in call.updated,
        )
        for (name, value), tiling, own_dims in zip(call.operands + call.outputs, tilings, dims, strict=True)
    ]
    operands, outputs = places[: len(call.operands)], places[len(call.operands) :]
    specs = tuple(place.spec for place in outputs)
    # Only a sum can stay pending, and not even that in a scalar, which one rank may want to read alone.
    reductions = tuple(combine if s.layout.partial and (combine != "sum" or not s.shape) else None for s in specs)
    return Plan(
        kernel=kernel,
        operand_specs=tuple(spec for _, spec in call.operands),
        output_specs=specs,
        lengths=call.lengths,
        reductions=reductions if any(reductions) else None,
        bind=functools.partial(bind, operands, outputs, call.lists if kernel.wants_boxes else None),
    )


def _operand_specs(operands: list[tuple[str, Any]]) -> list[tuple[str, Spec]]:
    """A Python number takes the dtype of the tensors beside it where it can, as in NumPy."""
    dtypes = [value.dtype for _, value in operands if isinstance(value, Tensor)]

    def spec(value: Any) -> Spec:
        if isinstance(value, Tensor):
            return value._spec
        alone = get_default_dtype() if isinstance(value, float) else np.dtype(type(value))
        return Spec(Tiling.of(None, ()).layout, (), np.result_type(*dtypes, type(value)()) if dtypes else alone)

    return [(name, spec(value)) for name, value in operands]
