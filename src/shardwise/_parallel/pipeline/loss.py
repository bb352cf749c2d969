"""The loss of a batch, from the losses of its micro-batches.

It is their mean, each weighted by its *share*. But a built-in loss is a mean over a total of its own, such as the class
weights of the labels that it does not ignore. So each call of one is rescaled, from the micro-batch's share to its
fraction of that total. Backward starts before the last forward pass, so the fractions must be known early: the ops
that made the call's targets out of one micro-batch's are run on the others' too.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.core.autograd.grad_mode import recording
from shardwise.core.dispatch.audit import expecting_nan
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.core.errors import describe
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import arithmetic_dtype

Targets = Tensor | tuple[Tensor, ...]
Derivation = Callable[[Sequence[Tensor]], Any]  # from any batch's targets, what loss_fn has made of this one's

_OVER_LABELS = {"cross_entropy", "linear_cross_entropy", "nll_loss"}
_OVER_ELEMENTS = {
    *("mse_loss", "l1_loss", "huber_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_NEGLIGIBLE = 2.0**-60  # the share of a micro-batch without labels, so that a built-in loss can still count it


class BatchLoss:
    """Runs `loss_fn` once on each micro-batch, in order. With a `weight_fn`, that gives the shares, and is all."""

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Tensor],
        weight_fn: Callable[[Any], Any] | None,
        whole: Targets,
        parts: list[Targets],
    ) -> None:
        self._loss_fn, self._rescales, self._whole, self._parts = loss_fn, weight_fn is None, whole, parts
        self._shares = _fractions([float((weight_fn or _default_weight)(part)) for part in parts])
        self.value = 0.0 if any(self._shares) else float("nan")
        # By a built-in loss's place among the calls of those: each micro-batch's fraction as foreseen, and its total.
        self._foreseen: dict[int, list[float] | None] = {}
        self._totals: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * len(parts))

    def add(self, output: Any, index: int) -> tuple[Tensor, float]:
        """A micro-batch's loss, and its weight in the batch's."""
        share, calls = self._shares[index], _Calls(self._parts[index], functools.partial(self._rescaled, index))
        with expecting_nan(not share), using(calls) if self._rescales else contextlib.nullcontext():
            loss = self._loss_fn(output, self._parts[index])
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise TypeError(f"Pipeline: loss_fn must return a tensor of one element, not {describe(loss)}")
        value = loss.item()
        if any(loss is total for total in calls.sums):
            share = 1.0
        elif not share and np.isfinite(value) and any(own and own[index] for own in self._foreseen.values()):
            share = _NEGLIGIBLE
        if share:  # or it is a mean of nothing, 0 / 0
            self.value += share * value
        return loss, share

    def is_exact(self) -> bool:
        """Whether the fractions have turned out as foreseen, once all micro-batches have been added."""
        return all(
            np.allclose(_fractions(totals), self._foreseen[place] or (), rtol=1e-5, atol=0)
            for place, totals in self._totals.items()
        )

    def _rescaled(self, index: int, place: int, op: Any, values: list[Any], derivation: Derivation | None) -> Tensor:
        if place not in self._foreseen:
            self._foreseen[place] = self._foresee(index, op, values, derivation)
        if (fractions := self._foreseen[place]) is None:
            return op.schema.call(op, values)
        self._totals[place][index] = total = _total(op, values, _targets(op, values))
        if not total and any(fractions):
            return op.schema.call(op, _replaced(op, values, reduction="sum"))
        mean, factor = op.schema.call(op, values), fractions[index] / (self._shares[index] or _NEGLIGIBLE)
        return mean if abs(factor - 1) < 1e-12 else mean.astype(arithmetic_dtype(mean.dtype)) * factor

    def _foresee(self, index: int, op: Any, values: list[Any], derivation: Derivation | None) -> list[float] | None:
        """None leaves a call as it is."""
        derived = None
        if derivation is not None:
            with contextlib.suppress(ValueError, IndexError):  # it has used something of one micro-batch's shape
                derived = [derivation(_listed(targets)) for targets in (self._whole, *self._parts)]
        if derived is None:
            return self._shares if op.name in _OVER_LABELS and not index else None
        whole, *parts = derived
        if whole.size != sum(part.size for part in parts):  # not a mean over the batch, but over one sample, say
            return None
        return _fractions([_total(op, values, part) for part in parts])


class _Calls(Mode):
    """Observes one run of `loss_fn`. It notes how tensors derive from the targets, and hands on each built-in mean."""

    def __init__(self, targets: Targets, rescaled: Callable[..., Tensor]) -> None:
        self.sums: list[Tensor] = []  # the results of built-in losses with reduction="sum"
        self._rescaled, self._means, self._trains = rescaled, 0, recording.get()
        self._derivations: dict[Tensor, Derivation] = {
            target: functools.partial(lambda place, targets: targets[place], place)
            for place, target in enumerate(_listed(targets))
        }

    def call(self, op: Any, values: list[Any]) -> Any:
        if op.name not in _OVER_LABELS | _OVER_ELEMENTS or not any(map(self._counts, _outputs(op, values))):
            return self._noted(op, values, super().call(op, values))
        reduction = values[op.schema.names.index("reduction")]
        if reduction in ("mean", "batchmean"):
            self._means += 1
            targets = _targets(op, values)
            derivation = self._derivations.get(targets) if isinstance(targets, Tensor) else None
            return self._rescaled(self._means, op, values, derivation)
        result = super().call(op, values)
        self.sums += [result] * (reduction == "sum")
        return result

    def _counts(self, output: Any) -> bool:
        """Not a loss that is only logged, nor one of a rank's own shard."""
        if not isinstance(output, Tensor) or output._spec.layout.per_rank:
            return False
        return not self._trains or (recording.get() and output.requires_grad)

    def _noted(self, op: Any, values: list[Any], result: Any) -> Any:
        if not op.schema.updated and self._derives(values):
            several = isinstance(result, list | tuple)
            for place, item in enumerate(result if several else [result]):
                if isinstance(item, Tensor) and not item.requires_grad and item not in self._derivations:
                    self._derivations[item] = functools.partial(self._again, op, values, place if several else None)
        return result

    def _derives(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._derives, value))
        return isinstance(value, Tensor) and value in self._derivations

    def _again(self, op: Any, values: list[Any], place: int | None, targets: Sequence[Tensor]) -> Any:
        def anew(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(anew, value))
            return self._derivations[value](targets) if self._derives(value) else value

        given = anew(values)
        if op.name == "reshape" and -1 not in (shape := np.ravel(given[1]).tolist()):
            given[1] = [-1, *shape[1:]]  # micro-batches differ in length
        result = op.schema.call(op, given)
        return result if place is None else result[place]


def _outputs(op: Any, values: list[Any]) -> list[Any]:
    """The arguments of a built-in loss that the model's output is made of."""
    return [values[0], values[1], values[3]] if op.name == "linear_cross_entropy" else values[:1]


def _targets(op: Any, values: list[Any]) -> Any:
    return values[op.schema.names.index("targets" if op.name in _OVER_LABELS else "target")]


def _total(op: Any, values: list[Any], targets: Any) -> float:
    """What a call with these `targets` divides by, or a fixed multiple of that."""
    if op.name in _OVER_ELEMENTS:
        return float(targets.size)
    named = dict(zip(op.schema.names, values, strict=True))
    class_weights = None if op.name == "linear_cross_entropy" else named["weight"]
    return float(ops._label_total(targets, class_weights, named["ignore_index"], np.float64))


def _replaced(op: Any, values: list[Any], **changes: Any) -> list[Any]:
    return [changes.get(name, value) for name, value in zip(op.schema.names, values, strict=True)]


def _fractions(weights: list[float]) -> list[float]:
    total = sum(weights)
    return [weight and weight / total for weight in weights]


def _listed(targets: Targets) -> Sequence[Tensor]:
    return targets if isinstance(targets, tuple) else [targets]


def _default_weight(targets: Targets) -> Tensor | float:
    first = _listed(targets)[0]
    return (first != -100).sum() if first.dtype.kind == "i" else len(first)
