"""A batch's loss from the last stage's results, and where each micro-batch's backward pass starts."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from shardwise._creation import ones
from shardwise._pipeline.batch import Batch, Results
from shardwise._pipeline.program import NeedsWholeBatch, Program, StandIn, Step
from shardwise.core._tape import backward, grad
from shardwise.core._tensor import Tensor, as_tensor, piece_of
from shardwise.core.audit import expecting_nan
from shardwise.core.dtypes import HALVES, arithmetic_dtype, is_float
from shardwise.core.errors import INPUT_ERRORS, describe
from shardwise.core.grad_mode import recording
from shardwise.core.registry import ops

LossFunction = Callable[[Any, Any], Tensor]
Seeds = list[tuple[Tensor, Tensor | None]]  # tensors, each with its gradient


class Loss(Protocol):
    def add(self, result: Any, index: int) -> None:
        """Take the last stage's result for the next micro-batch."""

    def seeds(self, index: int) -> Seeds:
        """Where that micro-batch's backward pass starts."""

    def finish(self) -> float:
        """The batch's loss, once the loss function's own parameters have all of their gradients."""


def loss_for(function: LossFunction, weight_fn: Callable[[Any], Any] | None, batch: Batch, first: Any) -> Loss:
    """`first` is the last stage's result for the first micro-batch."""
    if weight_fn is not None or len(batch.spans) == 1:
        return Averaged(function, weight_fn or (lambda targets: 1), batch)
    try:
        return Summed(function, batch, first)
    except (NeedsWholeBatch, *INPUT_ERRORS):  # a fault of the function's own shows again on real values
        return Joined(function, batch, first)


class Averaged:
    """The weighted mean of the micro-batches' own losses. One of weight 0 has a mean of 0 / 0, and is left out."""

    def __init__(self, function: LossFunction, weight_fn: Callable[[Any], Any], batch: Batch) -> None:
        self._function, self._targets = function, [batch.targets_of(index) for index in range(len(batch.spans))]
        self._weights = [float(weight_fn(targets)) for targets in self._targets]
        self._total = 0.0 if any(self._weights) else math.nan
        self._seeds: dict[int, Seeds] = {}

    def add(self, result: Any, index: int) -> None:
        with expecting_nan(not self._weights[index]):
            loss = _checked(self._function(result, self._targets[index]))
        if self._weights[index]:
            share = self._weights[index] / sum(self._weights)
            self._total += share * loss.item()
            # Scaled by an op, since in 16 bits the share itself would be rounded.
            scaled = _widened(loss) * share
            self._seeds[index] = [(scaled, as_tensor(1, scaled.dtype, scaled.device).reshape(scaled.shape))]

    def seeds(self, index: int) -> Seeds:
        return self._seeds.pop(index, [])

    def finish(self) -> float:
        return self._total


class Summed:
    """A loss that is linear in sums over the samples, to which each micro-batch adds its terms. See `program.py`."""

    def __init__(self, function: LossFunction, batch: Batch, first: Any) -> None:
        self._batch, self._results, self._program = batch, Results(batch, first), Program(batch.samples, batch.mesh)
        self._inputs = [
            self._program.stand_in(shape, x.dtype, x.device, 0 if has_samples else None)
            for x, (shape, has_samples) in zip(self._results.tensors(first, 0), self._results.outputs, strict=True)
        ]
        self._loss = self._program.trace(function, self._results.holding(self._inputs), batch.targets)
        if not isinstance(self._loss, StandIn) or self._loss.size != 1:
            raise NeedsWholeBatch
        made = [*self._inputs, *(result for step in self._program.body for result in step.results)]
        self._sums = [value for value in made if value.sample_dim is None]
        self._totals: dict[Tensor, Tensor] = {}
        self._constants: dict[Tensor, Tensor] = {}  # for each that has a history, a leaf that collects its gradient
        self._factors = self._slopes() if recording.get() else {}
        self._seeds: dict[int, Seeds] = {}

    def add(self, result: Any, index: int) -> None:
        values: dict[Tensor, Tensor] = dict(zip(self._inputs, self._results.tensors(result, index), strict=True))
        terms = {}
        for statistic in self._inputs:
            # One of no labels is 0 / 0, and is left out.
            if statistic.sample_dim is None and (share := self._batch.shares[index]):
                terms[statistic] = _widened(values[statistic]) * share
        for step in self._program.body:
            self._run(step, values, index)
            terms |= {x: _widened(values[x]) for x in step.results if x.sample_dim is None}
        for value, term in terms.items():
            wide = term.detach().astype(np.float64) if is_float(term.dtype) else term
            self._totals[value] = self._totals[value] + wide if value in self._totals else wide
        self._seeds[index] = [(term, self._factors[value]) for value, term in terms.items() if value in self._factors]

    def seeds(self, index: int) -> Seeds:
        return self._seeds.pop(index)

    def finish(self) -> float:
        totals = {
            x: total.astype(arithmetic_dtype(x.dtype)) if is_float(x.dtype) else total
            for x, total in self._totals.items()
        }
        values = self._after_tail(totals)
        loss = values[self._loss]
        if recording.get():
            if loss.requires_grad:
                backward([loss], [None])
            run_backward([(constant, leaf.grad) for constant, leaf in self._constants.items()])
        for stand_in, value in values.items():  # the function may have kept some, for a log
            stand_in._hold(piece_of(value))
        self._program.body, self._program.tail = [], []  # the stand-ins and their program refer to each other
        return loss.item()

    def _slopes(self) -> dict[Tensor, Tensor]:
        """The loss's slope in each sum. The tail is linear, so any values will do."""
        sums: dict[Tensor, Tensor] = {
            x: ones(x.shape, dtype=arithmetic_dtype(x.dtype), device=x.device, requires_grad=is_float(x.dtype))
            for x in self._sums
        }
        loss, varying = self._after_tail(sums)[self._loss], [x for x in self._sums if is_float(x.dtype)]
        if not loss.requires_grad:
            return {}
        return dict(zip(varying, grad(loss, [sums[x] for x in varying]), strict=True))

    def _after_tail(self, sums: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        values = dict(sums)
        for step in self._program.tail:
            self._run(step, values, 0)
        return values

    def _run(self, step: Step, values: dict[Tensor, Tensor], index: int) -> None:
        operands = [
            values[x] if isinstance(x, StandIn) else self._constant(x, dim, index)
            for x, dim in zip(step.operands, step.sample_dims, strict=True)
        ]
        shapes = [self._batch.part_shape(x.shape, x.sample_dim, index) for x in step.results]
        values.update(zip(step.results, step.run(operands, shapes), strict=True))

    def _constant(self, x: Any, sample_dim: int | None, index: int) -> Any:
        if isinstance(x, Tensor) and not x.is_leaf:  # backward may go through its history only once
            x = self._constants.setdefault(x, x.detach().requires_grad_())
        return x if sample_dim is None else self._batch.part(x, sample_dim, index)


class Joined:
    """Any other loss, taken of all the results joined. No backward pass can start before the last forward one."""

    def __init__(self, function: LossFunction, batch: Batch, first: Any) -> None:
        self._function, self._batch, self._results = function, batch, Results(batch, first)
        self._outputs: dict[int, list[tuple[Tensor, Tensor]]] = {}  # each with a leaf of its value
        self._total = math.nan

    def add(self, result: Any, index: int) -> None:
        tensors = self._results.tensors(result, index)
        self._outputs[index] = [(x, x.detach().requires_grad_(x.requires_grad)) for x in tensors]
        if len(self._outputs) == len(self._batch.spans):
            joined = [self._joined(place) for place in range(len(tensors))]
            loss = _checked(self._function(self._results.holding(joined), self._batch.targets))
            self._total = loss.item()
            if recording.get() and loss.requires_grad:
                backward([loss], [None])

    def seeds(self, index: int) -> Seeds:
        return [(x, leaf.grad) for x, leaf in self._outputs.pop(index)]

    def finish(self) -> float:
        return self._total

    def _joined(self, place: int) -> Tensor:
        parts = [outputs[place][1] for outputs in self._outputs.values()]
        if self._results.outputs[place].has_samples:
            return ops.concat(parts)
        terms = [_widened(part) * share for part, share in zip(parts, self._batch.shares, strict=True) if share]
        mean = functools.reduce(ops.add, terms)
        return mean.astype(parts[0].dtype) if is_float(parts[0].dtype) else mean


def run_backward(seeds: Seeds) -> None:
    """One pass from all that have a gradient. That of a 16-bit leaf is float32, and a seed has its tensor's dtype."""
    wanted = [(x, seed) for x, seed in seeds if seed is not None and x.requires_grad]
    backward([x for x, _ in wanted], [seed if seed.dtype == x.dtype else seed.astype(x.dtype) for x, seed in wanted])


def _widened(x: Tensor) -> Tensor:
    return x.astype(np.float32) if x.dtype in HALVES else x


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.size != 1 or loss._spec.layout.per_rank:
        raise TypeError(f"Pipeline: loss_fn must return a global tensor of one element, not {describe(loss)}")
    return loss
