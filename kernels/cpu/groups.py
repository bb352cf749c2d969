"""The float32 products of consecutive groups of rows, each with a matrix of its own, which may be of 16-bit floats.

A plain product is one group. A group of few rows goes to `gemv`. The others go to `amx` if that can take them, and
otherwise to `gemm`. Each of the three is compiled only when a group needs it.
"""

import functools
import itertools
import operator
from typing import Any

import ml_dtypes
import numpy as np

from shardwise.kernels.cpu import amx, gemm, gemv
from shardwise.kernels.cpu.halves import converted
from shardwise.kernels.cpu.vectors import BITS
from shardwise.kernels.runtime.jit import Array, Function, call_at, strided
from shardwise.kernels.runtime.threads import SMALLEST_SHARE, run_together, thread_count

_BLOCK_ROWS = 512  # whose part of `x` stays in the second-level cache while `gemm` passes over the columns
_FEWEST_SHARED_ROWS = 128  # each thread that has rows of a group packs that group's matrix
_COLUMN_UNIT = 64
_FLOAT32 = np.dtype(np.float32)


def multiply(offsets: list[int], x: Array, weights: Array, bias: Array | None, out: Array) -> None:
    """`out[rows] = x[rows] @ weights[g] + bias[g]`, where group g has the rows from `offsets[g]` to the next offset.

    `out` has contiguous rows, and is float32 if any operand is 16-bit. Only the weights are sure not to be copied,
    provided that they have contiguous rows or columns.
    """
    counts = [*filter(None, map(operator.sub, offsets[1:], offsets))]
    if not counts or not out.size:
        return
    if weights.itemsize not in weights.strides[1:]:
        weights = weights.copy()
    weights = weights.view(BITS.get(weights.dtype, weights.dtype))
    has_few, has_many = min(counts) <= gemv.MOST_ROWS, max(counts) > gemv.MOST_ROWS
    by_amx = has_many and weights.dtype == np.uint16 and amx.is_usable()
    if by_amx and x.dtype == ml_dtypes.bfloat16:  # which is so much faster that it takes the small groups too
        has_few, x = False, (x if x.itemsize in x.strides else x.copy()).view(np.uint16)
    else:
        x = converted(x, out.dtype)
        x = x.copy() if (has_few or by_amx) and x.strides[1] != x.itemsize else x
    start = np.zeros((1, out.shape[1]), out.dtype) if bias is None else np.ascontiguousarray(bias, out.dtype)
    operands, size = (weights, x, start, np.array(offsets), out), x.shape[1] * out.shape[1]
    if has_few:
        _share(_by_gemv, size * len(counts), 1, *operands)
    if has_many:
        work = size * len(x) // gemv.MOST_ROWS
        _share(_by_amx_or_gemm if by_amx else _by_gemm, work, len(x) // _FEWEST_SHARED_ROWS, *operands)


def multiply_few(x: Array, weight: Array, bias: Array | None, out: Array) -> bool:
    """`x @ weight + bias` for 16-bit weights, if one call of `gemv` can take all as it is. Returns whether it did.

    Between two products, generation runs Python from cold caches, where `multiply` would take half as long as the loop.
    """
    depth, width = weight.shape
    height = out.size // (width or 1)
    fits = 0 < height <= gemv.MOST_ROWS and weight.size < 2 * SMALLEST_SHARE and weight.itemsize in weight.strides
    if not (fits and x.dtype is out.dtype is _FLOAT32 and x.flags.c_contiguous):
        return False
    start, offsets = _one_group(height, width)
    start = start if bias is None else np.ascontiguousarray(bias[None], out.dtype)
    bits = weight[None].view(BITS[weight.dtype])
    _by_gemv(bits, x.reshape(height, depth), start, offsets, out.reshape(height, width), 0, height)
    return True


@functools.lru_cache(maxsize=64)
def _one_group(height: int, width: int) -> tuple[Array, Array]:
    return np.zeros((1, width), _FLOAT32), np.array([0, height])


def _share(
    loop: Function, work: int, most_bands: int, weights: Array, x: Array, start: Array, offsets: Array, out: Array
) -> None:
    """Give each thread a band of rows and a range of columns. No sum is divided, so the threads change no result."""
    shares = work // SMALLEST_SHARE
    if shares < 2 or (shares := min(shares, thread_count())) < 2:
        loop(weights, x, start, offsets, out, 0, len(x))
        return
    bands = max(count for count in range(1, max(min(shares, most_bands), 1) + 1) if shares % count == 0)
    calls = [
        (weights[..., left:right], x, start[:, left:right], offsets, out[:, left:right], top, bottom)
        for top, bottom in _ranges(len(x), bands, 1)
        for left, right in _ranges(out.shape[1], shares // bands, _COLUMN_UNIT)
    ]
    run_together(loop, calls)


def _ranges(length: int, count: int, unit: int) -> list[tuple[int, int]]:
    edges = {length * share // count // unit * unit for share in range(count)}
    return list(itertools.pairwise([*sorted(edges), length]))


def _gemv(
    weights: Array, x: Array, start: Array, offsets: Array, out: Array, top: int, bottom: int, product: int
) -> None:
    for group in range(len(weights)):
        first, last, own = max(offsets[group], top), min(offsets[group + 1], bottom), group % len(start)
        if first < last and offsets[group + 1] - offsets[group] <= gemv.MOST_ROWS:
            call_at(product, (x[first:last], weights[group], start[own : own + 1], out[first:last]))


def _gemm(
    weights: Array, x: Array, start: Array, offsets: Array, out: Array, top: int, bottom: int, product: int
) -> None:
    packed = gemm.packing_buffer(out)
    for group in range(len(weights)):
        first, last, own = max(offsets[group], top), min(offsets[group + 1], bottom), group % len(start)
        if first < last and offsets[group + 1] - offsets[group] > gemv.MOST_ROWS:
            blocks = -((first - last) // _BLOCK_ROWS)
            for block in range(blocks):
                rows = slice(first + (last - first) * block // blocks, first + (last - first) * (block + 1) // blocks)
                call_at(product, (x[rows], weights[group], start[own : own + 1], out[rows], packed))


def _amx(weights: Array, x: Array, start: Array, offsets: Array, out: Array, top: int, bottom: int) -> bool:
    scratch, is_right, fewest = amx.buffers(out), True, 0 if x.itemsize == 2 else gemv.MOST_ROWS
    for group in range(len(weights)):
        first, last, own = max(offsets[group], top), min(offsets[group + 1], bottom), group % len(start)
        if first < last and offsets[group + 1] - offsets[group] > fewest:
            weight, following = weights[group], weights[min(group + 1, len(weights) - 1)]
            is_right &= amx.multiply(x[first:last], weight, start[own : own + 1], out[first:last], following, scratch)
    return is_right


_by_gemv_at, _by_gemm_at, _by_amx = (strided(loop, reads=4) for loop in (_gemv, _gemm, _amx))


def _by_gemv(weights: Array, x: Array, *others: Array | int) -> None:
    _by_gemv_at(weights, x, *others, gemv.address(x.dtype, weights.dtype))


def _by_gemm(weights: Array, x: Array, *others: Array | int) -> None:
    _by_gemm_at(weights, x, *others, gemm.address(x.dtype, weights.dtype))


def _by_amx_or_gemm(weights: Array, x: Array, *others: Any) -> None:
    """A NaN may have come from splitting an infinity into terms, which bfloat16 rows do not need."""
    if not _by_amx(weights, x, *others) and x.itemsize != 2:
        _by_gemm(weights, x, *others)
