"""Helpers for ops that take an axis, shared by the built-in plugins."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from shardwise.core import Factors, Meta
from shardwise.dist import Array

Axis = int | Sequence[int] | None


def one_axis(axis: int, ndim: int) -> int:
    return normalize_axis_index(axis, ndim)


def some_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """The distinct, non-negative axes that `axis` names; None names all."""
    return _some_axes(tuple(axis) if isinstance(axis, list) else axis, ndim)


@lru_cache(maxsize=1024)
def _some_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    axis = one_axis(axis, len(shape))
    return (*shape[:axis], length, *shape[axis + 1 :])


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in pairs)


def positions(shape: tuple[int, ...], dim: int) -> Array:
    """Each element's index along `dim`, in an array that broadcasts to `shape`."""
    return np.arange(shape[dim]).reshape(shape[dim], *[1] * (len(shape) - dim - 1))


def factor_names(axes: Iterable[int]) -> list[str]:
    return [f"d{axis}" for axis in axes]


def term(ndim: int, unsplit: int | None = None) -> list[str]:
    """A rule's term with the factors d0, d1, ..., in which the dimension `unsplit` has none."""
    names = factor_names(range(ndim))
    if unsplit is not None:
        names[unsplit] = "_"
    return names


def along(x: Meta, axis: int, inputs: int = 1, outputs: int = 1, linear: str = "") -> Factors:
    """The rule of an op that works on whole lines along `axis`, in tensors that otherwise match `x`."""
    names = term(x.ndim, unsplit=axis)
    return Factors(([names] * inputs, [names] * outputs), linear=linear)
