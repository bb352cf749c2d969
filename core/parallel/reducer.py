"""Reducing gradients in buckets: before a step, or as backward produces them."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from shardwise.core.opdef.registry import ops
from shardwise.core.parallel import buckets
from shardwise.core.tensor._tensor import Tensor, from_piece, piece_of
from shardwise.dist.layout.tiling import ways
from shardwise.dist.runtime.world import current_transport

Deliver = Callable[[Tensor, Tensor], None]  # takes a leaf and its reduced gradient

_MOST_IN_FLIGHT = 2


def reduce_gradients(leaves: Iterable[Tensor], early: bool = True) -> None:
    """Leave no `.grad` Partial, and under ZeRO, split. A sparse one is left for the op that reads it.

    If `early`, later backward passes begin this work themselves, where they can hide it.
    """
    dense = [leaf for leaf in leaves if isinstance(leaf.grad, Tensor)]
    if early and current_transport.get().overlaps:
        _expect(dense)
    reducer = _Reducer(_assign, background=False)
    for leaf in dense:
        if _is_scattered(leaf, leaf.grad):
            reducer.add(leaf, leaf.grad, buckets.BUCKET_BYTES)
        elif (zero := leaf._zero) is not None and zero.divides and leaf.grad._tiling.with_partial(()) != zero.split:
            leaf.grad = leaf.grad._resharded(zero.split)
    reducer.finish()
    for leaf in dense:
        layout = leaf.grad._spec.layout
        if layout.partial and ways(layout, layout.partial) == 1:
            leaf.grad = leaf.grad._resharded(leaf.grad._tiling.with_partial(()))
        elif layout.partial:
            reducer.add(leaf, leaf.grad, buckets.BUCKET_BYTES)
    reducer.finish()


def scatter_at_once(leaf: Tensor, term: Tensor, backward: Any) -> None:
    """The `_grad_hook` of ZeRO stages 2 and 3, under which whole gradients must never pile up."""
    zero: Any = leaf._zero
    if _is_scattered(leaf, term):
        _reducer_of(backward, _Terms).add(leaf, term, zero.prefetcher.bucket_bytes)
    else:
        backward.add(leaf, term)


class _ReduceEarly:
    """A `_grad_hook` that begins to reduce a gradient once it has had as many terms as in the step before.

    So it waits for all uses of a weight, and for the last of several passes. A wrong guess costs only time, since a
    partial term can be added to a gradient that is reduced.
    """

    def __init__(self, bucket_bytes: int) -> None:
        self._bucket_bytes, self._expected, self._count = bucket_bytes, 1, 0

    def restart(self) -> None:
        self._expected, self._count = self._count or self._expected, 0

    def __call__(self, leaf: Tensor, term: Tensor, backward: Any) -> None:
        backward.add(leaf, term)
        self._count += 1
        if self._count == self._expected:
            earlier = leaf.grad
            backward.settle(leaf)
            total, leaf.grad = leaf.grad, earlier
            reducer, layout, zero = _reducer_of(backward, _Totals), total._spec.layout, leaf._zero
            reducer.totals[leaf] = total  # until its sum arrives
            if _is_scattered(leaf, total) if zero and zero.divides else ways(layout, layout.partial) > 1:
                reducer.add(leaf, total, self._bucket_bytes)


def _expect(leaves: list[Tensor]) -> None:
    new = [leaf for leaf in leaves if leaf._grad_hook is None and leaf.grad._spec.layout.partial]
    size = buckets.size_within_a_pass(sum(buckets.share_of(leaf.grad._tiling, leaf.grad.dtype) for leaf in new))
    for leaf in new:
        leaf._grad_hook = _ReduceEarly(size)
    for leaf in leaves:
        if isinstance(leaf._grad_hook, _ReduceEarly):
            leaf._grad_hook.restart()


class _Reducer:
    """Fills a bucket for each kind of gradient, and sends it when it is full."""

    def __init__(self, deliver: Deliver, background: bool) -> None:
        self._deliver, self._background = deliver, background
        self._open: dict[Hashable, dict[Tensor, Tensor]] = {}
        self._filled: dict[Hashable, int] = {}
        self._in_flight: deque[tuple[list[Tensor], buckets.Results]] = deque()

    def add(self, leaf: Tensor, grad: Tensor, bucket_bytes: int) -> None:
        spec, zero = grad._spec, leaf._zero
        scatter_axis = zero.axis if zero is not None and _is_scattered(leaf, grad) else None
        kind = scatter_axis, spec.layout.mesh, spec.layout.partial, spec.dtype, spec.device
        if leaf in self._open.get(kind, ()):
            self._open[kind][leaf] = ops.add(self._open[kind][leaf], grad)
            return
        nbytes = buckets.share_of(grad._tiling, spec.dtype)
        if nbytes >= buckets.ALONE_BYTES:
            self._start(scatter_axis is not None, {leaf: grad})
            return
        if kind in self._open and buckets.is_full(self._filled[kind], nbytes, bucket_bytes):
            self._send(kind)
        self._open.setdefault(kind, {})[leaf] = grad
        self._filled[kind] = self._filled.get(kind, 0) + nbytes
        if self._filled[kind] >= bucket_bytes:
            self._send(kind)

    def finish(self) -> None:
        for kind in list(self._open):
            self._send(kind)
        self._collect(0)

    def _send(self, kind: Any) -> None:
        del self._filled[kind]
        self._start(kind[0] is not None, self._open.pop(kind))

    def _start(self, scatters: bool, grads: dict[Tensor, Tensor]) -> None:
        leaves: list[Any] = list(grads)
        terms = [piece_of(grad, rounded=False) for grad in grads.values()]
        if scatters:
            results = buckets.scatter(terms, [leaf._zero for leaf in leaves], self._background)
        else:
            results = buckets.reduce(terms, self._background)
        self._in_flight.append((leaves, results))
        self._collect(_MOST_IN_FLIGHT * self._background)

    def _collect(self, left: int) -> None:
        while len(self._in_flight) > left:
            leaves, results = self._in_flight.popleft()
            for leaf, piece in zip(leaves, results(), strict=True):
                self._deliver(leaf, from_piece(piece))


class _Terms(_Reducer):
    """Gives its results back to the pass, which adds them up."""

    def __init__(self, backward: Any) -> None:
        super().__init__(backward.add, current_transport.get().overlaps)


class _Totals(_Reducer):
    """Its results replace `.grad` as the pass ends, so that one that raises changes none, as on a single machine."""

    def __init__(self, backward: Any) -> None:
        self.totals: dict[Tensor, Tensor] = {}
        super().__init__(self.totals.__setitem__, current_transport.get().overlaps)

    def finish(self) -> None:
        super().finish()
        for leaf, total in self.totals.items():
            leaf.grad = total


def _reducer_of(backward: Any, kind: type[_Terms | _Totals]) -> Any:
    if kind not in backward.unfinished:
        backward.unfinished[kind] = kind(backward)
    return backward.unfinished[kind]


def _is_scattered(leaf: Tensor, grad: Tensor) -> bool:
    """Whether a reduce-scatter along the ZeRO axis would put `grad` where it belongs."""
    zero = leaf._zero
    if zero is None or not zero.divides or zero.axis not in grad._spec.layout.partial:
        return False
    return grad._tiling.with_partial(()) == zero.declared


def _assign(leaf: Tensor, grad: Tensor) -> None:
    leaf.grad = grad
