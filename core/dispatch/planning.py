"""What happens on a miss in the plan cache: infer the outputs, and choose the layouts under which to run."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from shardwise.core.dispatch._arguments import is_moderate
from shardwise.core.dispatch._dispatch import KernelPlan
from shardwise.core.dispatch._in_place import InPlacePlan
from shardwise.core.dispatch.local_plan import OffsetSource, OperandPlan, localize, offset_sources
from shardwise.core.dispatch.outputs import Outputs
from shardwise.core.opdef.kernel import Kernel
from shardwise.core.opdef.schema import ABSENT, Schema
from shardwise.core.spmd.factors import Dim, Factors, declared_name
from shardwise.core.spmd.solver import Problem
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import (
    INTEGERS,
    DType,
    arithmetic_dtype,
    as_dtype,
    get_default_dtype,
    is_float,
    result_type,
)
from shardwise.core.tensor.meta import Meta, Spec
from shardwise.dist.devices import CPU, common_device
from shardwise.dist.guard.fingerprint import stable_hash
from shardwise.dist.layout.tiling import Shape, Tiling, common_mesh, ways
from shardwise.dist.runtime.world import get_world_size

KernelFor = Callable[[list[DType]], Kernel]  # from the dtypes of the buffers: the operands' and then the outputs'

_NARROW_INTEGERS = [dtype for dtype in INTEGERS if dtype.itemsize < 8]


class Call:
    """One call of an op, reduced to what every rank knows about it."""

    def __init__(
        self, schema: Schema, infer: Callable[..., Any], values: Sequence[Any], on_host: Collection[str] = ()
    ) -> None:
        schema.check_types(values)
        self.schema = schema
        given = list(schema.operands(values))
        self.operands = _operand_specs(given)
        self.mesh = common_mesh([spec.layout for _, spec in self.operands])
        if not self.operands:
            raise ValueError("it needs at least one tensor")
        self.sparse = _sparse_names(given)
        self.moderate = _moderate_names(given)
        self._infer(infer, values)
        self._widen_integers(infer, values)
        for name, meta in self.outputs:
            if not isinstance(meta, Meta):
                raise TypeError(f"its infer-meta returned {meta!r} for {name}, not a Meta")
        self.updated = {schema.names[position] for position in schema.updated}
        for name, length in zip(schema.outputs, self.lengths or [None] * len(schema.outputs), strict=True):
            if length == ABSENT and len(schema.outputs) == 1:
                raise TypeError(f"its infer-meta returned None for {name}, not a Meta")
            if length != ABSENT and (length is not None) != (name in schema.lists):
                raise TypeError(f"its infer-meta must return a list for {name} exactly if that is annotated list[Meta]")
        self._check_updates()
        self.device = common_device(
            x.device for name, x in given if isinstance(x, Tensor) and (name not in on_host or x.device != CPU)
        )
        # Arithmetic on 16-bit floats runs in float32, so a Python number need not lose its digits first.
        widens = self.updated or all(is_float(meta.dtype) for _, meta in self.outputs)
        for index, ((name, spec), (_, value)) in enumerate(zip(self.operands, given, strict=True)):
            if not isinstance(value, Tensor):
                dtype = arithmetic_dtype(spec.dtype) if widens else spec.dtype
                self.operands[index] = name, Spec(spec.layout, (), dtype, CPU if name in on_host else self.device)

    @property
    def shapes(self) -> list[Shape]:
        """Of the operands and then the outputs."""
        return [spec.shape for _, spec in self.operands] + [meta._known_shape for _, meta in self.outputs]

    @property
    def lineage(self) -> int:
        """A hash of the op, its attributes, and its operands' shapes and dtypes."""
        named = zip(self.schema.names, self.arguments, strict=True)
        attributes = [_portable(value) for name, value in named if name not in self.schema.tensors]
        return stable_hash(repr([self.schema.name, attributes, [str(spec.meta) for _, spec in self.operands]]))

    def _infer(self, infer: Callable[..., Any], values: Sequence[Any]) -> None:
        self.arguments = self.schema.replace_operands(values, [spec.meta for _, spec in self.operands])
        self.outputs, self.lengths = self.schema.spread(self.schema.call(infer, self.arguments))

    def _widen_integers(self, infer: Callable[..., Any], values: Sequence[Any]) -> None:
        """A Python integer need not fit the tensors' dtype if the result does not depend on it: `uint8s / 256`."""
        narrow, outputs = self.operands, self.outputs
        self.operands = [
            (
                name,
                Spec(spec.layout, (), as_dtype(int), CPU)
                if type(value) is int and spec.dtype in _NARROW_INTEGERS
                else spec,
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


def splits_a_whole_dimension(call: Call, rule: Factors) -> bool:
    """Whether the first tensor parameter arrives split along a dimension that the rule needs whole."""
    if call.mesh is None:
        return False
    problem = Problem(rule, call.schema, call.mesh, call.operands, call.outputs)
    return any(
        (dim is None or declared_name(dim.factor) in rule.whole) and length > 1 and ways(layout, axes) > 1
        for value, layout in zip(problem.operands, problem.layouts, strict=True)
        if value.name == call.schema.tensors[0]
        for dim, length, axes in zip(value.dims, value.meta.shape, layout.splits, strict=True)
    )


def make_plan(call: Call, rule: Factors | None, multipliers: Collection[str], kernel_for: KernelFor) -> KernelPlan:
    """Without a rule, every operand is replicated. See `Problem` for `multipliers`."""
    if call.mesh is None or rule is None:
        per_rank = any(spec.layout.per_rank for _, spec in call.operands)
        tilings = [Tiling.of(call.mesh, shape, per_rank=per_rank) for shape in call.shapes]
        return _plan_under(call, kernel_for, tilings, [[] for _ in tilings], {}, "sum")
    problem = Problem(rule, call.schema, call.mesh, call.operands, call.outputs, multipliers)
    strategy = problem.solve()
    dims = [value.dims for value in problem.values]
    return _plan_under(call, kernel_for, strategy.tilings, dims, offset_sources(problem, strategy), rule.combine)


def _plan_under(
    call: Call,
    kernel_for: KernelFor,
    tilings: list[Tiling],
    dims: list[list[Dim]],
    sources: dict[str, OffsetSource],
    combine: str,
) -> KernelPlan:
    planned = [
        OperandPlan(
            name,
            Spec(tiling.layout, tiling.shape, value.dtype, value.device if isinstance(value, Spec) else call.device),
            own_dims,
            sources,
            given=value if isinstance(value, Spec) else None,
            is_updated=name in call.updated,
        )
        for (name, value), tiling, own_dims in zip(call.operands + call.outputs, tilings, dims, strict=True)
    ]
    operands, outputs = planned[: len(call.operands)], planned[len(call.operands) :]
    kernel = kernel_for([each.spec.stored_dtype for each in planned])
    unknown_dims = [meta._unknown_dims for _, meta in call.outputs]
    if any(unknown_dims) and not kernel.returns:
        raise TypeError("the shape of an output depends on data, so its kernel must be declared with returns=True")
    return (InPlacePlan if call.updated else KernelPlan)(
        lineage=call.lineage,
        device=call.device,
        kernel=kernel,
        operand_specs=tuple(spec for _, spec in call.operands),
        needs_contiguous=tuple(not kernel.strided and name not in call.sparse for name, _ in call.operands),
        outputs=Outputs(call.schema, tuple(each.spec for each in outputs), call.lengths, unknown_dims, combine),
        localize=functools.partial(localize, operands, outputs, call.schema.lists if kernel.wants_boxes else None),
    )


def _portable(attribute: Any) -> Any:
    """As much of it as is sure to read the same in every process."""
    if isinstance(attribute, slice):
        attribute = attribute.start, attribute.stop, attribute.step
    if isinstance(attribute, tuple | list):
        return [_portable(item) for item in attribute]
    if isinstance(attribute, int | np.integer):
        return int(attribute)
    return attribute if isinstance(attribute, float | str) else None


def _moderate_names(operands: list[tuple[str, Any]]) -> set[str]:
    """The parameters that are given only Python numbers, of a size that `is_moderate`."""
    others = {name for name, x in operands if not is_moderate(x)}
    return {name for name, _ in operands} - others


def _sparse_names(operands: list[tuple[str, Any]]) -> tuple[str, ...]:
    kinds = {(name, getattr(value, "_stands_for", None) is not None): None for name, value in operands}
    if len(kinds) > len(dict(operands)):
        raise TypeError("a list must hold only tensors or only SelectedRows")
    return tuple(name for name, is_sparse in kinds if is_sparse)


def _operand_specs(operands: list[tuple[str, Any]]) -> list[tuple[str, Spec]]:
    """A Python number takes the dtype of the tensors beside it where it can, as in NumPy."""
    dtypes = [value.dtype for _, value in operands if isinstance(value, Tensor)]

    def spec(value: Any) -> Spec:
        if isinstance(value, Tensor):
            return value._spec
        alone = get_default_dtype() if isinstance(value, float) else np.dtype(type(value))
        return Spec(Tiling.of(None, ()).layout, (), result_type(*dtypes, type(value)()) if dtypes else alone, CPU)

    return [(name, spec(value)) for name, value in operands]
