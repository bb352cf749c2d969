"""The dimensions along which a model can be split, found from its ops' sharding rules.

One forward pass runs without a mesh. Wherever a rule gives one factor to dimensions of several tensors, those are one
`Dimension`: an MLP's hidden width is the columns of one weight, its bias, and the rows of the next. Splitting all of a
dimension costs nothing, except where an op meets a tensor that lacks it. Repeated layers then share their dimensions.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwise._estimate.meta_kernels import is_view
from shardwise._planner.job import Job
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.core.dispatch.op_plan import OpPlan
from shardwise.core.spmd.factors import declared_name
from shardwise.core.spmd.solver import Problem
from shardwise.core.tensor._tensor import Tensor, piece_of
from shardwise.core.tensor.dtypes import HALVES
from shardwise.core.tensor.meta import Meta
from shardwise.core.tree import leaves
from shardwise.dist.layout.mesh import ProcessMesh

_NEGLIGIBLE = 0.01  # the share of the weights and of the products under which a dimension is left whole

Dims = frozenset["Dimension"]


@dataclass(eq=False)
class Dimension:
    members: dict[str | int, int]  # which of its dimensions it is, by a parameter's name or an input's place
    length: int  # the shortest of its factors, such as the number of heads
    is_routed_to: bool  # whether rows are routed to where its parts are, as to experts
    flops: int = 0  # of the forward ops that it splits
    # The bytes and the number of the tensors that its split would make the ranks sum, by those tensors' dimensions.
    crossings: Counter[Dims] = field(default_factory=Counter)
    crossing_counts: Counter[Dims] = field(default_factory=Counter)

    @property
    def is_data(self) -> bool:
        """Whether it runs along the inputs, like the batch or the sequence."""
        return any(isinstance(key, int) for key in self.members)


class Weights(NamedTuple):
    dims: Dims
    itemsize: int
    is_trained: bool

    @property
    def state_itemsize(self) -> int:
        """Of AdamW's state, with a master copy for 16 bits."""
        return self.is_trained * (12 if self.itemsize == 2 else 2 * self.itemsize)


@dataclass
class Profile:
    """A forward pass, summed up by the dimensions that would divide each part of it."""

    choices: list[Dimension] = field(default_factory=list)  # that are worth splitting
    routed: list[Dimension] = field(default_factory=list)  # rows that are exchanged, and split as the data is
    calls: int = 0
    flops: Counter[Dims] = field(default_factory=Counter)
    streamed_bytes: Counter[Dims] = field(default_factory=Counter)
    elementwise_bytes: Counter[Dims] = field(default_factory=Counter)
    activations: Counter[Dims] = field(default_factory=Counter)  # bytes
    exchanged: Counter[Dims] = field(default_factory=Counter)  # bytes of routed rows
    exchanges: int = 0
    weights: Counter[Weights] = field(default_factory=Counter)  # elements
    trains: bool = False

    @property
    def has_optimizer(self) -> bool:
        return any(weights.is_trained for weights in self.weights)


class _Value(NamedTuple):
    key: int
    ndim: int
    nbytes: int
    needs_gradient: bool
    factors: dict[int, Hashable]  # by dimension, for those that the op can split


class _Call(NamedTuple):
    operands: list[_Value]
    outputs: list[_Value]
    flops: int
    is_view: bool
    splits_anything: bool  # by a decomposition, where its rule does not


def profile_of(job: Job) -> Profile:
    tracer, members, trains = _Tracer(), dict[str | int, Any](), [False]

    def forward(batch: list[Tensor]) -> None:
        members.update({name: (tracer.key_of(x), x.shape) for name, x in job.parameters.items()})
        members.update({place: (tracer.key_of(x), x.shape) for place, x in enumerate(batch)})
        tracer.weights.update(members[name][0] for name in job.parameters)
        with using(tracer):
            trains[0] = job.loss(batch).requires_grad

    job.dry_run(forward)
    _tie_repeats(tracer, members)
    return _summed_up(job, tracer, members, trains[0])


class _Tracer(Mode):
    """A union-find over (tensor, dimension). A tensor is known by its array, which its aliases share."""

    def __init__(self) -> None:
        self._arrays: dict[int, Any] = {}
        self._parents: dict[Hashable, Hashable] = {}
        self.calls: list[_Call] = []
        self.weights: set[int] = set()  # the parameters, and their views and casts
        self.lengths: list[tuple[Hashable, int]] = []
        self.pinned: list[list[Hashable]] = []  # the pinned factors of each call
        self.exchanged: list[_Value] = []

    def find(self, node: Hashable) -> Hashable:
        while (parent := self._parents.get(node, node)) != node:
            self._parents[node] = grandparent = self._parents.get(parent, parent)
            node = grandparent
        return node

    def unite(self, first: Hashable, second: Hashable) -> None:
        self._parents[self.find(second)] = self.find(first)

    def key_of(self, tensor: Tensor) -> int:
        array = piece_of(tensor, rounded=False).array
        return id(self._arrays.setdefault(id(array), array))

    def plan(self, op: Any, arguments: list[Any], plan: OpPlan) -> OpPlan:
        return plan if plan.kind == "decomposition" else _Traced(self, op, arguments, plan)

    def value(self, tensor: Tensor, factors: dict[int, Hashable]) -> _Value:
        key = self.key_of(tensor)
        for dim, factor in factors.items():
            self.unite((key, dim), factor)
        return _Value(key, tensor.ndim, tensor.size * tensor.dtype.itemsize, tensor.requires_grad, factors)


class _Traced:
    def __init__(self, tracer: _Tracer, op: Any, arguments: list[Any], plan: OpPlan) -> None:
        self._tracer, self._plan, self.kind = tracer, plan, plan.kind
        if plan.kind == "kernel":
            self._call = call = op.describe(arguments)
            self._rule, self._is_view = op.rule_for(call), is_view(op, call)
            self._problem = self._rule and Problem(self._rule, op.schema, ProcessMesh([0]), call.operands, call.outputs)

    def run(self, op: Any, values: list[Any], operands: list[Any]) -> Any:
        result = self._plan.run(op, values, operands)
        outputs = [x for x in leaves(result) if isinstance(x, Tensor)]
        if self.kind == "kernel":
            self._note_kernel(op, operands, outputs[len(outputs) - len(self._call.outputs) :], result)
        elif operands and len(outputs) == 1:
            self._note_exchange(operands[0], outputs[0])
        return result

    def _note_kernel(self, op: Any, operands: list[Any], outputs: list[Tensor], result: Any) -> None:
        tracer, problem, number = self._tracer, self._problem, len(self._tracer.calls)
        free = {f: n for f, n in problem.lengths.items() if n > 1} if problem else {}
        are_weights = [not isinstance(x, Tensor) or tracer.key_of(x) in tracer.weights for x in operands]
        for factor in [factor for factor in free if declared_name(factor) in self._rule.whole]:
            # A product's rule may allow a split of its weights only once they have it, as the fused loss's does.
            holders = zip(problem.values, are_weights + [False] * len(outputs), strict=True)
            if not op.flops or any(factor in value.factors and not is_weight for value, is_weight in holders):
                del free[factor]
        if all(are_weights):
            tracer.weights.update(map(tracer.key_of, outputs))
        tracer.lengths += [((number, factor), length) for factor, length in free.items()]
        tracer.pinned.append([(number, factor) for factor in free if declared_name(factor) in self._rule.pinned])

        def values(tensors: list[Any], first: int) -> list[_Value]:
            return [
                tracer.value(x, {i: (number, d.factor) for i, d in enumerate(dims) if d and d.factor in free})
                for place, x in enumerate(tensors, first)
                if isinstance(x, Tensor)
                for dims in [problem.values[place].dims if problem else []]
            ]

        flops = 0
        if op.flops:
            results = [result] if len(op.schema.outputs) == 1 else list(result)[-len(op.schema.outputs) :]
            flops = op.flops(*self._call.arguments, *map(_meta_of, results))
        described = values(operands, 0), values(outputs, len(operands))
        tracer.calls.append(_Call(*described, flops, self._is_view, op.split_decomposition is not None))

    def _note_exchange(self, given: Tensor, output: Tensor) -> None:
        """A collective op has no rule. One that keeps the shape only moves blocks, and others move whole rows."""
        tracer = self._tracer
        source, target = tracer.key_of(given), tracer.key_of(output)
        if given.shape == output.shape:
            for dim in range(given.ndim):
                tracer.unite((source, dim), (target, dim))
        elif min(given.ndim, output.ndim) > 1 and given.shape[-1] == output.shape[-1]:
            tracer.unite((source, given.ndim - 1), (target, output.ndim - 1))
            tracer.exchanged.append(tracer.value(output if output.ndim == 2 else given, {}))


def _meta_of(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_meta_of, value)]
    return Meta(value.shape, value.dtype) if isinstance(value, Tensor) else value


def _tie_repeats(tracer: _Tracer, members: dict[str | int, Any]) -> None:
    """Parameters whose names differ only in numbers split alike, and so do inputs along a dimension of one length.

    Two dimensions of one tensor are never tied, so in a plain stack of square layers every other one is.
    """
    holders: dict[Hashable, set[str | int]] = {}
    for name, (key, shape) in members.items():
        for dim in range(len(shape)):
            holders.setdefault(tracer.find((key, dim)), set()).add(name)
    firsts: dict[Hashable, list[Hashable]] = {}
    for name, (key, shape) in members.items():
        for dim, length in enumerate(shape):
            role = (pattern_of(name), shape, dim) if isinstance(name, str) else (dim, length)
            own, earlier = tracer.find((key, dim)), firsts.setdefault(role, [])
            fitting = (
                root for root in map(tracer.find, earlier) if root == own or holders[root].isdisjoint(holders[own])
            )
            if (root := next(fitting, None)) is None:
                earlier.append(own)
            elif root != own:
                tracer.unite(root, own)
                holders[root] |= holders.pop(own)


def pattern_of(name: str, count: int = 0) -> str:
    """With a wildcard for each of its numbers, or for the first `count`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=count)


def _summed_up(job: Job, tracer: _Tracer, members: dict[str | int, Any], trains: bool) -> Profile:
    by_root, profile = _dimensions(tracer, members), Profile(calls=len(tracer.calls), trains=trains)

    def among(nodes: Any) -> Dims:
        return frozenset(by_root[root] for root in map(tracer.find, nodes) if root in by_root)

    def own_dims(value: _Value) -> Dims:
        return among((value.key, dim) for dim in range(value.ndim))

    weights, crossed = tracer.weights, set()
    profile.routed = [each for each in by_root.values() if not each.members]
    stacks = {members[name][0] for each in by_root.values() if each.is_routed_to for name in each.members}
    for call in tracer.calls:
        values = call.operands + call.outputs
        split = among(factor for value in values for factor in value.factors.values())
        is_experts = any(value.key in stacks for value in call.operands)
        if call.is_view:
            stacks.update(value.key for value in call.outputs if is_experts)
        else:  # experts that run one by one have lost the dimension of their rows
            profile.flops[split.union(profile.routed * is_experts * split.isdisjoint(profile.routed))] += call.flops
            for value in values:
                passes = profile.streamed_bytes if call.flops else profile.elementwise_bytes
                passes[among(value.factors.values())] += value.nbytes
            for value in call.outputs:
                profile.activations[own_dims(value)] += value.nbytes * (
                    value.needs_gradient and value.key not in weights
                )
        for dimension in split:
            dimension.flops += call.flops
        for value in values:
            is_summed = value in call.outputs or value.needs_gradient
            held, lacked = own_dims(value), split if is_summed else frozenset()
            for dimension in (lacked | (frozenset() if call.splits_anything else held)) - among(value.factors.values()):
                if value.key not in weights and (dimension, value.key) not in crossed:
                    crossed.add((dimension, value.key))
                    dimension.crossings[held] += value.nbytes
                    dimension.crossing_counts[held] += 1
    for value in tracer.exchanged:
        profile.exchanged[own_dims(value)] += value.nbytes
    profile.exchanges = len(tracer.exchanged)
    for name, parameter in job.parameters.items():
        dims = among((members[name][0], dim) for dim in range(parameter.ndim))
        itemsize = 2 if parameter.dtype in HALVES else parameter.dtype.itemsize
        profile.weights[Weights(dims, itemsize, trains and parameter.requires_grad)] += parameter.size
    profile.choices = [each for each in by_root.values() if each.members and _matters(each, profile)]
    return profile


def _dimensions(tracer: _Tracer, members: dict[str | int, Any]) -> dict[Hashable, Dimension]:
    """By their roots: those of the parameters and inputs that some op can split, and those of routed rows."""
    lengths: dict[Hashable, int] = {}
    for factor, length in tracer.lengths:
        lengths[tracer.find(factor)] = min(length, lengths.get(tracer.find(factor), length))
    rows, found = {tracer.find((value.key, 0)): None for value in tracer.exchanged}, dict[Hashable, Dimension]()
    pinned = {
        root for own in tracer.pinned if not rows.keys().isdisjoint(roots := [*map(tracer.find, own)]) for root in roots
    }
    read = [value for call in tracer.calls if not call.is_view for value in call.operands]
    computed_with = {value.key for value in read} | {tracer.find(f) for value in read for f in value.factors.values()}
    for name, (key, shape) in members.items():
        for dim, length in enumerate(shape):
            root = tracer.find((key, dim))
            if tracer.exchanged and not dim and computed_with.isdisjoint((key, root)) and length > 1:
                root = "stack", pattern_of(str(name)).partition(".")[0], length  # whose entries are used one by one
                tracer.unite(root, (key, dim))
                lengths[root], pinned = length, pinned | {root}
            if root in lengths:
                found.setdefault(root, Dimension({}, lengths[root], root in pinned)).members.setdefault(name, dim)
    for root in rows:
        found.setdefault(root, Dimension({}, 2**62, True))
    return found


def _matters(dimension: Dimension, profile: Profile) -> bool:
    held = sum(count for weights, count in profile.weights.items() if dimension in weights.dims)
    shares = held / max(profile.weights.total(), 1), dimension.flops / (profile.flops.total() or math.inf)
    return dimension.is_data or max(shares) > _NEGLIGIBLE
