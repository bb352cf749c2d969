"""A matrix product that compiled kernels can call, and that suits the small matrices of a training step.

BLAS copies both operands and clears the result before it multiplies. This *packs* only the right one, a block of
columns at a time, and adds a bias as it stores. Each *tile* of the result is summed in vector registers:

    out[6 rows, a block's columns] = start + sum over k of  a[6 rows, k], each repeated across a vector,  *  packed[k]
"""

import functools
from typing import Any

import numpy as np
from numba.extending import intrinsic, register_jitable

from shardwise.kernels.cpu.vectors import CACHE_LINE, VECTOR_BYTES, Emitter, Matrix, Value, aligned, generated, index
from shardwise.kernels.runtime.jit import EXACT, Array, address_of, any_matrix, inlined

# A tile of 6 rows fills 24 of AVX-512's 32 registers, or 12 of AVX's 16.
_TILE_HEIGHTS = (6, 4, 2, 1)
_BLOCK_VECTORS = 4 if VECTOR_BYTES == 64 else 2
_BLOCK_DEPTH = 512
# Narrow blocks are packed several at a time, as a *panel*. A *band* of rows stays in the cache while it meets them all.
_PANEL_BLOCKS, _BAND_ROWS = 1 if VECTOR_BYTES == 64 else 8, 24
_UNROLLED = 4
_SMALLEST_PREFETCHED = 2**17  # elements; a smaller `b` is likely to be in a cache


@inlined
def packing_buffer(like: Array) -> Array:
    """Scratch space for `_multiply`."""
    return aligned(_PANEL_BLOCKS * _BLOCK_DEPTH, _BLOCK_VECTORS * VECTOR_BYTES // like.itemsize, like)


@functools.cache
def address(dtype: np.dtype[Any], dtype_of_b: np.dtype[Any]) -> int:
    """Of `_multiply`. Kernels run it as `call_at(address, (a, b, start, out, packed))`."""
    return address_of(_multiply, *map(any_matrix, (dtype, dtype_of_b, dtype, dtype, dtype)))


def _multiply(a: Array, b: Array, start: Array, out: Array, packed: Array) -> None:
    """`out = start + a @ b`, where `start` may be `out`, or one row for all.

    `a` may have any strides. `b` must have contiguous rows or columns, and the others contiguous rows. Beside float32,
    `b` may hold the bits of 16-bit floats, which are widened as they are packed.
    """
    (height, width), depth, by_rows = out.shape, a.shape[1], b.strides[1] == b.itemsize or b.shape[1] == 1
    panel, band = _PANEL_BLOCKS * packed.shape[1], _BAND_ROWS if _PANEL_BLOCKS > 1 else max(height, 1)
    for first in range(0, max(depth, 1), _BLOCK_DEPTH):
        last, left = min(first + _BLOCK_DEPTH, depth), 0
        while left < width:
            for top in range(0, max(height, 1), band):
                rows, right = slice(top, top + band), left
                earlier = out[rows] if first else start if len(start) == 1 else start[rows]
                for block in range(_PANEL_BLOCKS):
                    if right == width:
                        break
                    columns, own = slice(right, _block_end(right, out, packed)), packed[block * _BLOCK_DEPTH :]
                    if not top and by_rows:
                        _pack_rows(b[first:last, columns], own)
                    elif not top:
                        _pack_columns(b[first:last, columns], own)
                    # This block's place in the next panel. Each band prefetches a part of it.
                    later = b[first:last, right + panel :] if left + panel < width else b[last:, right - left :]
                    later = later[:_BLOCK_DEPTH, : packed.shape[1] * (b.size >= _SMALLEST_PREFETCHED)]
                    later = later if by_rows else later.T
                    if band < height:
                        later = later[len(later) * top // height : len(later) * rows.stop // height]
                    _multiply_packed(a[rows, first:last], own, earlier[:, columns], out[rows, columns], later)
                    right = columns.stop
            left = right


@register_jitable(**EXACT, _nrt=False)
def _block_end(column: int, out: Array, packed: Array) -> int:
    """The widest block that fits: a power of two of whole vectors, or what is left of the last one."""
    width, rest = packed.shape[1], out.shape[1] - column
    while width > max(rest, VECTOR_BYTES // out.itemsize):
        width //= 2
    return int(column + min(width, rest))


@intrinsic
def _pack_rows(typing: Any, b: Any, packed: Any) -> Any:
    def emit(code: Emitter, b: Matrix, packed: Matrix) -> None:
        masks = [code.first_lanes(code.builder.sub(b.width, index(v * code.lanes))) for v in range(_BLOCK_VECTORS)]
        with code.loop(index(0), b.height) as k:
            for v, mask in enumerate(masks):
                place = k, index(0), 0, v * code.lanes
                code.store(b.load(*place, mask), packed.at(*place))

    return generated(emit, b, packed)


@intrinsic
def _pack_columns(typing: Any, b: Any, packed: Any) -> Any:
    def emit(code: Emitter, b: Matrix, packed: Matrix) -> None:
        build, last = code.builder, code.builder.sub(b.width, index(1))
        with code.loop(index(0), b.width, code.lanes) as first, code.loop(index(0), b.height, code.lanes) as k:
            mask = code.first_lanes(build.sub(b.height, k))
            columns = [code.smaller(build.add(first, index(lane)), last) for lane in range(code.lanes)]
            for down, row in enumerate(code.transposed([b.load(k, column, mask=mask) for column in columns])):
                code.store(row, packed.at(k, first, down))

    return generated(emit, b, packed)


@intrinsic
def _multiply_packed(typing: Any, a: Any, packed: Any, start: Any, out: Any, later: Any) -> Any:
    """The width of `out` is a power of two of whole vectors, or at most one vector.

    `later` is the next block to be packed, in contiguous rows. Each of the largest tiles prefetches a few rows.
    """

    def emit(code: Emitter, a: Matrix, packed: Matrix, start: Matrix, out: Matrix, later: Matrix) -> None:
        build = code.builder
        tiles = build.udiv(out.height, index(_TILE_HEIGHTS[0]))
        share = build.udiv(build.add(later.height, tiles), build.add(tiles, index(1)))
        share = build.select(build.icmp_signed(">", later.width, index(0)), share, index(0))
        for vectors in (2**power for power in range(_BLOCK_VECTORS.bit_length())):
            with build.if_then(
                build.icmp_signed("==" if vectors > 1 else "<=", out.width, index(vectors * code.lanes))
            ):
                done, mask = index(0), None if vectors > 1 else code.first_lanes(out.width)
                for height in _TILE_HEIGHTS:
                    end = build.sub(out.height, build.urem(build.sub(out.height, done), index(height)))
                    with code.loop(done, end, height) as row:
                        if (height, vectors) == (_TILE_HEIGHTS[0], _BLOCK_VECTORS):
                            _emit_prefetches(code, later, build.mul(build.udiv(row, index(height)), share), share)
                        _emit_tile(code, a, packed, start, out, row, height, vectors, mask)
                    done = end

    return generated(emit, a, packed, start, out, later)


def _emit_prefetches(code: Emitter, matrix: Matrix, first: Value, count: Value) -> None:
    stop = code.smaller(code.builder.add(first, count), matrix.height)
    with code.loop(first, stop) as row, code.loop(index(0), matrix.width, CACHE_LINE // matrix.itemsize) as column:
        code.prefetch(matrix.at(row, column), level=2)


def _emit_tile(
    code: Emitter,
    a: Matrix,
    packed: Matrix,
    start: Matrix,
    out: Matrix,
    row: Value,
    height: int,
    vectors: int,
    mask: Value,
) -> None:
    build, left = code.builder, index(0)
    offsets = [v * code.lanes for v in range(vectors)]
    sums = {(down, right): code.variable(code.zeros) for down in range(height) for right in offsets}
    for place in sums:
        code.prefetch(out.at(row, left, *place))

    def add(k: Value, step: int) -> None:
        line = {
            right: code.load(packed.at(k, left, 0, step * _BLOCK_VECTORS * code.lanes + right)) for right in offsets
        }
        for down in range(height):
            factor = code.load_repeated(a.at(row, k, down, step))
            for right in offsets:
                build.store(code.multiply_add(factor, line[right], build.load(sums[down, right])), sums[down, right])

    unrolled = index(0)
    if (height, vectors) == (_TILE_HEIGHTS[0], _BLOCK_VECTORS):  # constant offsets save the arithmetic on addresses
        unrolled = build.select(a.has_contiguous_rows(), build.and_(a.width, index(-_UNROLLED)), index(0))
        with code.loop(index(0), unrolled, _UNROLLED) as k:
            for step in range(_UNROLLED):
                add(k, step)
    with code.loop(unrolled, a.width) as k:
        add(k, 0)
    is_shared = build.icmp_signed("==", start.height, index(1))
    for (down, right), total in sums.items():
        own = build.select(is_shared, index(0), build.add(row, index(down)))
        result = build.fadd(build.load(total), code.load(start.at(own, left, 0, right), mask))
        code.store(result, out.at(row, left, down, right), mask)
