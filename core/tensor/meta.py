"""What is known about a tensor without its values."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from shardwise.core.tensor.dtypes import DType, arithmetic_dtype, as_dtype
from shardwise.dist.layout.interning import Interned
from shardwise.dist.layout.tiling import MAX_DIMS, Layout, Shape, Tiling
from shardwise.dist.reshard.precision import stored_dtype

MAX_ELEMENTS = 2**60  # so that a size in bytes fits in 64 bits

_name_of = cache(str)  # NumPy takes several microseconds to name a dtype


def checked_shape(lengths: Iterable[int]) -> Shape:
    shape = tuple(map(operator.index, lengths))
    if len(shape) > MAX_DIMS or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= MAX_ELEMENTS:
        raise ValueError(
            f"{shape} is no shape: it may have {MAX_DIMS} lengths, none negative, and under 2**60 elements"
        )
    return shape


@dataclass(frozen=True)
class Meta:
    """A global shape and a dtype: what infer-meta takes and returns. A length that depends on data is None."""

    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        given = tuple(self.shape)
        if any([length is None for length in given]):  # noqa: C419  (a list is faster)
            known = checked_shape(0 if length is None else length for length in given)
            given = tuple(n if old is not None else old for n, old in zip(known, given, strict=True))
        else:
            given = checked_shape(given)
        object.__setattr__(self, "shape", given)
        object.__setattr__(self, "dtype", as_dtype(self.dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _unknown_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim, length in enumerate(self.shape) if length is None) if None in self.shape else ()

    @property
    def _known_shape(self) -> Shape:
        """The shape with 0 for each length that depends on data."""
        return tuple(length or 0 for length in self.shape) if None in self.shape else self.shape

    def __str__(self) -> str:
        return f"{_name_of(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Spec(Interned):
    """Everything about a tensor that a plan depends on, as one object that hashes by identity."""

    layout: Layout
    shape: Shape
    dtype: DType
    device: str

    @cached_property
    def meta(self) -> Meta:
        return Meta(self.shape, self.dtype)

    @cached_property
    def tiling(self) -> Tiling:
        """Unless the layout is ragged, when the tensor has the shard offsets."""
        return Tiling(self.layout, self.shape)

    @cached_property
    def stored_dtype(self) -> DType:
        """Of its buffer."""
        return stored_dtype(self.dtype, self.layout)

    @cached_property
    def widened(self) -> "Spec | None":
        """The same in float32, if it is a 16-bit float."""
        wide = arithmetic_dtype(self.dtype)
        return None if wide == self.dtype else Spec(self.layout, self.shape, wide, self.device)

    def __str__(self) -> str:
        value = str(self.meta) if self.device == "cpu" else f"{self.meta} on {self.device}"
        if self.layout.mesh is None:
            return f"{value}{' per rank' * self.layout.per_rank}"
        return f"{value} as {self.layout.placements}"
