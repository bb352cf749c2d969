"""Backward over the tape. Gradients are global values, computed by ordinary ops; nothing here knows the rank count.

An implicit reshard is not a node: a moved tensor is the same value, and sends its gradient to the same place.
There the contributions of equal layout are added, and only then moved to the layout of the value that they belong to.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any

from shardwise.core.errors import describe, naming
from shardwise.core.grad_mode import in_backward, recording, setting
from shardwise.core.gradient import Gradient, Source
from shardwise.core.meta import Spec
from shardwise.core.registry import ops
from shardwise.dist.layout import Cuts, Layout, Tiling
from shardwise.dist.mesh import same_grid
from shardwise.dist.world import get_world_size

if TYPE_CHECKING:
    from shardwise.core._dispatch import Node
    from shardwise.core._tensor import Tensor

Edge = tuple[Any, int]  # (a node, which of its outputs), or (a leaf tensor, 0)


def backward(root: Tensor, seed: Tensor | None, retain_graph: bool) -> None:
    with setting(recording, False), setting(in_backward, True):
        sweep = _Sweep("backward", root, seed, None, retain_graph)
        for leaf in sweep.leaves.values():
            sweep.receive((leaf, 0), leaf.grad)
            leaf.grad = sweep.total((leaf, 0))


def grad(output: Tensor, inputs: Tensor | Iterable[Tensor], create_graph: bool = False) -> tuple[Tensor, ...]:
    """The gradients of a scalar `output` with respect to `inputs`, leaving every `.grad` alone.

    With `create_graph` they can be differentiated again. An input that `output` does not depend on gets zeros.
    """
    wanted: list[Any] = [inputs] if hasattr(inputs, "_spec") else list(inputs)
    if not all(getattr(tensor, "requires_grad", False) for tensor in [output, *wanted]):
        raise ValueError(f"grad({describe(output)}, {describe(wanted)}): each must be a tensor with requires_grad")
    edges = [_edge(tensor) for tensor in wanted]
    with setting(recording, create_graph), setting(in_backward, True):
        sweep = _Sweep("grad", output, None, edges, retain_graph=create_graph)
        totals = [sweep.total(edge) for edge in edges]
    return tuple(total if total.ndim else total._moved(total._tiling.with_partial(())) for total in totals)


@lru_cache(maxsize=4096)
def gradient_tiling(have: Layout, primal: Tiling, is_leaf: bool) -> Tiling:
    """Where the gradient of a value belongs, given the layout in which it arrives.

    It takes the value's splits and cuts, so that backward works on the same local shapes as forward did. Along an
    axis that replicates the value it may stay as it is, and for a leaf a split becomes a pending sum: both put
    communication off, for parameters until the gradient buckets.
    """
    layout = primal.layout
    if have.mesh is None:
        return Tiling.of(None, primal.shape, per_rank=have.per_rank) if layout.mesh is None else primal.with_partial(())
    if layout.mesh is None:
        if is_leaf:  # it has no mesh, so neither has its gradient, provided that every rank can get it
            return Tiling.of(None if have.mesh.size == get_world_size() else have.mesh, primal.shape)
        primal = Tiling.of(have.mesh, primal.shape)
    elif not same_grid(have.mesh, layout.mesh):
        return primal.with_partial(())
    free = set(primal.layout.replicated_axes)
    if is_leaf:
        return primal.with_partial(free & {*have.partial, *have.split_axes})
    for dim, axes in enumerate(have.splits):
        if axes and not layout.splits[dim] and free.issuperset(axes):
            primal = primal.with_dim(dim, axes)
    return primal.with_partial(free & {*have.partial})


class _Sweep:
    """One pass from a root towards the leaves, or with `targets`, only as far as it takes to reach them."""

    def __init__(
        self, caller: str, root: Tensor, seed: Tensor | None, targets: Sequence[Edge] | None, retain_graph: bool
    ) -> None:
        self._root, self._retain_graph = root, retain_graph
        self._targets = {(id(origin), index) for origin, index in targets or ()}
        self._on_path = None if targets is None else self._nodes_on_path()
        self._terms: dict[tuple[int, int], dict[tuple[Spec, Cuts], Tensor]] = {}
        self._queue: list[tuple[int, Node]] = []
        self._queued: set[int] = set()
        self.leaves: dict[int, Tensor] = {}
        with naming(caller, tensor=root, grad=seed):
            seed = self._checked_seed(seed)
        self.receive(_edge(root), seed)
        while self._queue:  # latest first: the order is the tape's, and so the same on every rank
            self._run(heapq.heappop(self._queue)[1])

    def receive(self, edge: Edge, term: Tensor | None) -> None:
        if term is None:
            return
        origin, index = edge
        terms = self._terms.setdefault((id(origin), index), {})
        key = (term._spec, term._cuts)
        terms[key] = terms[key] + term if key in terms else term
        if _is_leaf(origin):
            self.leaves[id(origin)] = origin
        elif origin.order not in self._queued:
            self._queued.add(origin.order)
            heapq.heappush(self._queue, (-origin.order, origin))

    def total(self, edge: Edge) -> Tensor:
        """The sum of all that an edge has received, laid out as a gradient of its value."""
        spec, cuts = _described(edge)
        primal, key = Tiling(spec.layout, spec.shape, cuts), (id(edge[0]), edge[1])
        terms = self._terms.pop(key, None)
        if not terms:
            return ops.full_like(self._root._sibling(primal.with_partial(()), spec.dtype), 0)
        total = reduce(ops.add, [_placed(term, primal, _is_leaf(edge[0])) for term in terms.values()])
        if key in self._targets:
            self._terms[key] = {(total._spec, total._cuts): total}
        return total

    def _checked_seed(self, seed: Tensor | None) -> Tensor:
        root = self._root
        if not root.requires_grad:
            raise ValueError("no gradient leads to this tensor; set requires_grad on its inputs, outside no_grad()")
        if seed is None and root.size != 1:
            raise ValueError("only a tensor of one element has a gradient of its own; reduce it, as with sum()")
        if seed is None:
            return ops.full_like(root._sibling(root._tiling.with_partial(()), root.dtype), 1)
        if seed.shape != root.shape:
            raise ValueError("grad must have the tensor's shape")
        return seed.astype(root.dtype)

    def _nodes_on_path(self) -> set[int]:
        nodes, stack = {}, [self._root._origin]
        while stack:
            node = stack.pop()
            if node is not None and not _is_leaf(node) and node.order not in nodes:
                nodes[node.order] = node
                stack += [origin for edges in node.edges for origin, _ in _spread(edges)]
        self._on_path = set()
        for order in sorted(nodes):
            if any(map(self._wants, nodes[order].edges)):
                self._on_path.add(id(nodes[order]))
        return self._on_path

    def _wants(self, edges: Any) -> bool:
        if self._on_path is None or edges is None:
            return edges is not None
        return any(id(origin) in self._on_path or (id(origin), i) in self._targets for origin, i in _spread(edges))

    def _run(self, node: Node) -> None:
        wanted = {position for position, edges in enumerate(node.edges) if self._wants(edges)}
        if not wanted:
            return
        _check_runnable(node, wanted)
        totals: dict[int, Any] = {}
        for gradient in node.op.gradients:
            if not wanted.isdisjoint(gradient.of):
                results = gradient.function(*[self._argument(node, source, totals) for source in gradient.sources])
                for position, result in zip(gradient.of, _one_each(node, gradient, results), strict=True):
                    if position in wanted and result is not None:
                        self._send(node, position, result)
        if not self._retain_graph:
            node.saved, node.versions = None, []

    def _send(self, node: Node, position: int, result: Any) -> None:
        edges = node.edges[position]
        for edge, term in zip(edges, result, strict=True) if isinstance(edges, list) else [(edges, result)]:
            if term is not None and self._wants(edge):
                spec = _described(edge)[0]
                if term.shape != spec.shape or term.dtype != spec.dtype:
                    term = _unbroadcast(term, spec, node.op.name)
                self.receive(edge, term)

    def _argument(self, node: Node, source: Source, totals: dict[int, Any]) -> Any:
        schema = node.op.schema
        output = source.position - len(schema.names)
        if source.is_gradient:
            wanted = range(len(schema.outputs)) if source.position < 0 else [output]
            for index in wanted:
                if index not in totals:
                    totals[index] = _each_output(node, index, lambda flat: self.total((node, flat)))
            return totals[wanted[0]] if len(wanted) == 1 else schema.result_type(*map(totals.get, wanted))
        value = (node.saved or ())[source.position]
        if source.form is not None:
            return _description(value, source.form)
        if output >= 0 and recording.get():
            # The tape keeps outputs without their history, which a second derivative needs back.
            aliases = iter(value if isinstance(value, list) else [value])
            return _each_output(node, output, lambda flat: next(aliases)._with_origin(node, flat))
        return value


def _edge(tensor: Tensor) -> Edge:
    return (tensor if tensor._origin is None else tensor._origin), tensor._index


def _is_leaf(origin: Any) -> bool:
    return hasattr(origin, "_spec")


def _described(edge: Edge) -> tuple[Spec, Cuts]:
    origin, index = edge
    return (origin._spec, origin._cuts) if _is_leaf(origin) else origin.outputs[index]


def _spread(edges: Any) -> Iterator[Edge]:
    return (edge for edge in (edges if isinstance(edges, list) else [edges]) if edge is not None)


def _description(saved: Any, form: type) -> Any:
    """The Meta or the Tiling of what the tape kept of an operand."""
    if saved is None or isinstance(saved, list):
        return saved and [_description(item, form) for item in saved]
    spec, cuts = saved if isinstance(saved, tuple) else (saved._spec, saved._cuts)
    return Tiling(spec.layout, spec.shape, cuts) if form is Tiling else spec.meta


def _each_output(node: Node, output: int, make: Any) -> Any:
    """`make(flat index)` for a declared output, or a list of them if it is a list."""
    if node.lengths is None:
        return make(output)
    first, length = sum(1 if n is None else n for n in node.lengths[:output]), node.lengths[output]
    return make(first) if length is None else [make(first + offset) for offset in range(length)]


def _placed(term: Tensor, primal: Tiling, is_leaf: bool) -> Tensor:
    have = term._spec.layout
    if have is primal.layout and term._cuts == primal.cuts and not have.partial:
        return term
    target = gradient_tiling(have, primal, is_leaf)
    return term if target == term._tiling else term._moved(target)


def _one_each(node: Node, gradient: Gradient, results: Any) -> Sequence[Any]:
    if len(gradient.of) == 1:
        return (results,)
    if not isinstance(results, tuple) or len(results) != len(gradient.of):
        names = [node.op.schema.names[position] for position in gradient.of]
        raise TypeError(f"op {node.op.name}: its gradient must return a tuple with an entry for each of {names}")
    return results


def _unbroadcast(term: Tensor, spec: Spec, op: str) -> Tensor:
    extra = term.ndim - len(spec.shape)
    if extra < 0 or any(length not in (1, found) for length, found in zip(spec.shape, term.shape[extra:], strict=True)):
        raise ValueError(f"op {op}: its gradient returned {term._spec} for an operand of shape {spec.shape}")
    if extra:
        term = ops.sum(term, tuple(range(extra)))
    if term.shape != spec.shape:
        term = ops.sum(term, tuple(d for d, length in enumerate(spec.shape) if length != term.shape[d]), True)
    return term if term.dtype == spec.dtype else term.astype(spec.dtype)


def _check_runnable(node: Node, wanted: set[int]) -> None:
    name = node.op.name
    if node.saved is None:
        raise RuntimeError(f"backward has already run through this {name}; run forward again, or use retain_graph=True")
    for tensor, version in node.versions:
        if tensor._version != version:
            raise RuntimeError(
                f"the gradient of {name} needs its operand {tensor._spec}, which has since been overwritten; "
                f"call backward() before assign() or an optimizer's step()"
            )
    if missing := wanted.difference(*(gradient.of for gradient in node.op.gradients)):
        raise NotImplementedError(
            f"op {name} has no gradient for {node.op.schema.names[min(missing)]}; detach that operand"
        )
