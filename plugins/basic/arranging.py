"""Padding, repeating, rolling and triangles: all made of slices, broadcasts and `concat`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from shardwise.core import Tensor, as_tensor, composite, ops, tiling_of
from shardwise.plugins.axes import Axis, one_axis, resized
from shardwise.plugins.basic.joining import concat, split
from shardwise.plugins.basic.slicing import _unslice


@composite(
    samples=[((5, 3), 1), ((5, 3), ((0, 2), (1, 0)), "constant", 2.5), ((5, 3), (2, 4), "reflect"), ((5,), 1, "edge")]
)
def pad(
    x: Tensor,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    constant_values: float = 0,
) -> Tensor:
    """`x` with margins. `pad_width` is one width, one (before, after), or such a pair for each dimension."""
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu" or (widths < 0).any() or widths.ndim > 2:
        raise ValueError("pad_width must be integers, none negative: one, a pair, or a pair for each dimension")
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    is_zero = mode == "constant" and repr(constant_values) in ("0", "0.0")
    if is_zero and not any(tiling_of(x).layout.splits):  # in one pass, which would leave shards uneven
        spans = [(before, before + length, 1) for (before, _), length in zip(pairs, x.shape, strict=True)]
        return _unslice(x, spans, [sum(pair) + length for pair, length in zip(pairs, x.shape, strict=True)])
    x = +x
    for dim, (before, after) in enumerate(pairs):
        if before or after:
            if mode == "constant":
                value = as_tensor(constant_values, x.dtype, x.device)
                margins = [ops.broadcast_to(value, resized(x.shape, dim, width)) for width in (before, after)]
            else:
                sources = np.pad(np.arange(x.shape[dim]), (before, after), mode)
                margins = [x.take(sources[:before], dim), x.take(sources[len(sources) - after :], dim)]
            x = concat([margins[0]] * bool(before) + [x] + [margins[1]] * bool(after), dim)
    return x


@composite(samples=[((5, 3), 2), ((5, 3), (1, -1), (0, 1))])
def roll(x: Tensor, shift: int | Sequence[int], axis: Axis = None) -> Tensor:
    """`x` shifted along `axis`, with what falls off the end put first; by default as if flattened."""
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    x = +x
    for steps, dim in np.broadcast(shift, axis):
        dim = one_axis(dim, x.ndim)
        if x.shape[dim] and (offset := -int(steps) % x.shape[dim]):
            if tiling_of(x).layout.splits[dim]:  # where `split` would move data, and slices move none
                head, tail = (x[*[slice(None)] * dim, part] for part in (slice(offset), slice(offset, None)))
            else:
                head, tail = split(x, [offset], dim)
            x = concat([tail, head], dim)
    return x


@composite(samples=[((5, 3), 2), ((5, 3), 3, 0), ((5, 3), (2, 0, 1), -1)])
def repeat(x: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Each entry along `axis` that many times in a row; by default of the flattened tensor."""
    x, dim = (x.flatten(), 0) if axis is None else (x, one_axis(axis, x.ndim))
    if isinstance(repeats, Sequence):
        return x.take(np.repeat(np.arange(x.shape[dim]), repeats), dim)
    return _copies(x, dim + 1, repeats).reshape(resized(x.shape, dim, x.shape[dim] * repeats))


@composite(samples=[((5, 3), 2), ((3,), (2, 3)), ((5, 3), (2, 0))])
def tile(x: Tensor, reps: int | Sequence[int]) -> Tensor:
    """The whole of `x` that many times along each of the last dimensions."""
    counts = tuple(reps) if isinstance(reps, Sequence) else (reps,)
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for dim, count in enumerate(counts, x.ndim - len(counts)):
        if 1 < count <= 64 and tiling_of(x).layout.splits[dim]:
            x = concat([x] * count, dim)  # which keeps the split, at an exchange for each copy
        elif count != 1:
            x = _copies(x, dim, count).reshape(resized(x.shape, dim, x.shape[dim] * count))
    return x


def _copies(x: Tensor, dim: int, count: int) -> Tensor:
    if count < 0:
        raise ValueError("a number of repetitions must not be negative")
    return ops.broadcast_to(ops.expand_dims(x, dim), (*x.shape[:dim], count, *x.shape[dim:]))


@composite(samples=[((5, 3),), ((2, 3, 5), 1)])
def tril(x: Tensor, k: int = 0) -> Tensor:
    """Each matrix with zeros above its `k`-th diagonal."""
    return ops.where(_below(x, k), x, False)


@composite(samples=[((5, 3),), ((2, 3, 5), -1)])
def triu(x: Tensor, k: int = 0) -> Tensor:
    """Each matrix with zeros below its `k`-th diagonal."""
    return ops.where(_below(x, k - 1), False, x)


def _below(x: Tensor, k: int) -> Tensor:
    if x.ndim < 2:
        raise ValueError("x must be a matrix, or a batch of them")
    height, width = x.shape[-2:]
    dtype = np.int32 if width < 2**31 else np.int64  # of which a vector holds twice as many
    lasts = np.clip(np.arange(height)[:, None] + k, -1, width).astype(dtype)
    return ops.less_equal(as_tensor(np.arange(width, dtype=dtype), device=x.device), lasts)


OPS = [pad, roll, repeat, tile, tril, triu]
