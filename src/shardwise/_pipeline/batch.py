"""A batch and its micro-batches: cutting the one, and describing it from the last stage's results for the others."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from shardwise._pipeline.transfer import spread
from shardwise.core._tensor import Tensor
from shardwise.core.errors import describe
from shardwise.dist.layout import Shape
from shardwise.dist.mesh import ProcessMesh

_REMEDY = "return tensors with the samples first, or pass weight_fn to average the micro-batches' own losses"


class Output(NamedTuple):
    """A tensor that the last stage returns, as it would be for the whole batch."""

    shape: Shape
    has_samples: bool  # along dimension 0; or else it is a statistic, such as a balance loss


@dataclasses.dataclass
class Batch:
    spans: list[tuple[int, int]]  # of the micro-batches
    targets: Tensor | tuple[Tensor, ...]
    mesh: ProcessMesh | None  # the last stage's

    @property
    def samples(self) -> int:
        return self.spans[-1][1]

    def part(self, x: Tensor, dim: int, index: int) -> Tensor:
        """A micro-batch's part of `x`, which has equally many entries for each sample along `dim`."""
        (start, stop), each = self.spans[index], x.shape[dim] // self.samples
        return spread(x[*[slice(None)] * dim, start * each : stop * each], self.mesh)

    def part_shape(self, shape: Shape, dim: int | None, index: int) -> Shape:
        start, stop = self.spans[index]
        return tuple(n // self.samples * (stop - start) if d == dim else n for d, n in enumerate(shape))

    def targets_of(self, index: int) -> Any:
        if isinstance(self.targets, tuple):
            return tuple(self.part(x, 0, index) for x in self.targets)
        return self.part(self.targets, 0, index)

    @cached_property
    def shares(self) -> list[float]:
        """Each micro-batch's weight in a statistic: its labels other than -100, or if there are none, its samples."""
        first = self.targets[0] if isinstance(self.targets, tuple) else self.targets
        counts = [stop - start for start, stop in self.spans]
        if first.dtype.kind == "i" and (labels := (first != -100).sum(tuple(range(1, first.ndim))).numpy()).any():
            counts = [int(labels[start:stop].sum()) for start, stop in self.spans]
        return [count / sum(counts) for count in counts]

    def output(self, x: Tensor) -> Output:
        """From the first micro-batch's `x`. Samples may be flattened with what follows them, as in [tokens, width]."""
        count = self.spans[0][1]
        is_flattened = x.ndim > 1 and not len(x) % count and count not in x.shape[1:-1]
        if x.shape[:1] == (count,) or is_flattened:
            return Output((len(x) // count * self.samples, *x.shape[1:]), True)
        return Output(x.shape, False)


class Results:
    """What the last stage returns: tensors, perhaps within tuples, lists, dicts or dataclasses."""

    def __init__(self, batch: Batch, first: Any) -> None:
        self._batch = batch
        self._form, tensors = _flattened(first)
        self.outputs = [batch.output(x) for x in tensors]

    def tensors(self, result: Any, index: int) -> list[Tensor]:
        form, tensors = _flattened(result)
        shapes = [
            self._batch.part_shape(shape, 0 if has_samples else None, index) for shape, has_samples in self.outputs
        ]
        if form != self._form or [x.shape for x in tensors] != shapes:
            raise ValueError(
                f"Pipeline: the last stage's results do not join into one batch: micro-batch {index} gave "
                f"{describe(tensors)}, where the first suggests the shapes {shapes}; {_REMEDY}"
            )
        return tensors

    def holding(self, tensors: list[Any]) -> Any:
        """A result with `tensors` in place of its own."""
        supply = iter(tensors)
        return _mapped(lambda leaf: next(supply) if leaf is Tensor else leaf, self._form)


def _flattened(result: Any) -> tuple[Any, list[Tensor]]:
    """`result` with the class Tensor in place of each tensor, and those tensors."""
    tensors = []

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not leaf._spec.layout.per_rank:
            tensors.append(leaf)
            return Tensor
        if leaf is not None and not isinstance(leaf, int | float | str):
            raise TypeError(f"Pipeline: the last stage's {describe(leaf)} cannot be joined into one batch; {_REMEDY}")
        return leaf

    return _mapped(take, result), tensors


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_mapped(function, item) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_mapped(function, vars(value)))
    if isinstance(value, Mapping):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)
