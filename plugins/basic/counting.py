"""Turning class numbers into counts and into indicators."""

from typing import Any

import numpy as np

from shardwise.core import INTEGERS, Factors, Meta, Tensor, as_dtype, composite, is_float, op, ops
from shardwise.dist import Tiling
from shardwise.kernels import Array
from shardwise.kernels.runtime.devices import backend
from shardwise.plugins.basic.gathering import _scatter, blank, require_integers

MAX_CLASSES = 2**28

_LABELS = np.array([3, 0, 3, 1, 3])


@op(spmd=Factors("... -> ..."), samples=[(_LABELS, 3, 3)])
def _checked_labels(labels: Meta, classes: int, ignored: int | None) -> Meta:
    """The labels as int64, once all but `ignored` are known to be below `classes`."""
    require_integers(labels, name="labels")
    return Meta(labels.shape, np.dtype(np.int64))


@_checked_labels.kernel("cpu cuda", dtypes=INTEGERS, returns=True)
def _(labels: Array, classes: int, ignored: int | None) -> Array:
    return backend(labels).indices.checked(labels, 0, classes, "label", ignored).reshape(labels.shape)


@composite(samples=[(_LABELS, 5), (_LABELS[:4].reshape(2, 2), 4, np.int32)])
def one_hot(x: Tensor, num_classes: int, dtype: Any = None) -> Tensor:
    """A new last dimension of `num_classes` entries: 1 at `x`, and 0 elsewhere. By default they are floats."""
    if not 0 <= num_classes <= MAX_CLASSES:
        raise ValueError("num_classes must be between 0 and 2**28")
    return (_checked_labels(x, num_classes, None)[..., None] == np.arange(num_classes)).astype(as_dtype(dtype))


@composite(samples=[(_LABELS,), (_LABELS, (5,), 6)])
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs in `x`, or the sum of the `weights` there, in their float dtype or float64."""
    x = x.astype(np.int64) if x.dtype.kind == "b" else x
    require_integers(x, name="x")
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ValueError("x must have one dimension, and weights its shape")
    lowest, length = (x.min().item(), max(x.max().item() + 1, minlength)) if x.size else (0, minlength)
    if lowest < 0 or minlength < 0 or length > MAX_CLASSES:
        raise ValueError("the values and minlength must be between 0 and 2**28")
    terms = ops.full_like(x.astype(np.int64), 1) if weights is None else weights.astype(np.float64)
    totals = _scatter(terms, [x], blank(Tiling.of(None, (length,)), terms), 0, True)
    return totals.astype(weights.dtype) if weights is not None and is_float(weights.dtype) else totals


OPS = [one_hot, bincount, _checked_labels]
