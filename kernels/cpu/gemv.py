"""The product of a few rows with a matrix, as in generating text.

Its time is that of reading the matrix from memory, so nothing is packed. The matrix is read once, as a few *streams*
that start far apart and each run straight on. The processor then has more of it on the way than with a single stream,
or with neighbouring lines.
"""

import functools
from typing import Any

import numpy as np
from numba.extending import intrinsic

from shardwise.kernels.cpu.vectors import CACHE_LINE, VECTOR_BYTES, Emitter, Matrix, Value, generated, index
from shardwise.kernels.runtime.jit import Array, address_of, any_matrix

MOST_ROWS = 8
_REGISTERS = 16 if VECTOR_BYTES == 64 else 8  # that hold sums or weights; half of those that there are
_AHEAD = 512 if VECTOR_BYTES == 64 else 768  # bytes of each stream are prefetched


@functools.cache
def address(dtype: np.dtype[Any], dtype_of_b: np.dtype[Any]) -> int:
    """Of `_multiply`. Kernels run it as `call_at(address, (a, b, start, out))`."""
    return address_of(_multiply, *map(any_matrix, (dtype, dtype_of_b, dtype, dtype)))


def _multiply(a: Array, b: Array, start: Array, out: Array) -> None:
    """`out = start + a @ b`, where `a` has 1 to `MOST_ROWS` rows, and `start` has one.

    `b` must have contiguous rows or columns, and may hold the bits of 16-bit floats. The others have contiguous rows.
    """
    if b.strides[0] == b.itemsize:
        _dots(a, b.T, start, out)
        return
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            out[row, column] = start[0, column]
    _add_rows(a, b, out)


def _prefetch(code: Emitter, lines: Matrix, streams: list[Value], position: Value, length: int) -> None:
    """What each stream will read in place of the next `length` entries, `_AHEAD` later in its line or the next one."""
    build = code.builder
    later = build.add(position, code.smaller(index(_AHEAD // lines.itemsize), lines.width))
    wraps = build.icmp_signed(">=", later, lines.width)
    later, down = build.select(wraps, build.sub(later, lines.width), later), build.zext(wraps, later.type)
    for line in streams:
        for right in range(0, length, CACHE_LINE // lines.itemsize):
            code.prefetch(lines.at(build.add(line, down), later, 0, right))


@intrinsic
def _dots(typing: Any, a: Any, columns: Any, start: Any, out: Any) -> Any:
    """For contiguous columns: the dot products of all the rows of `a` with one column of each stream at a time."""

    def emit(code: Emitter, a: Matrix, columns: Matrix, start: Matrix, out: Matrix) -> None:
        build = code.builder
        for height in (2**power for power in range(MOST_ROWS.bit_length())):
            is_enough = build.icmp_signed("<=", a.height, index(height))
            with build.if_then(build.and_(is_enough, build.icmp_signed(">", a.height, index(height // 2)))):
                # What lies beyond the result repeats its last row or column.
                rows = [code.smaller(index(down), build.sub(a.height, index(1))) for down in range(height)]
                count, last = _REGISTERS // max(height, 2), build.sub(columns.height, index(1))
                span = build.udiv(build.add(last, index(count)), index(count))
                with code.loop(index(0), span) as first:
                    streams = [code.smaller(build.add(first, build.mul(span, index(s))), last) for s in range(count)]
                    _emit_dots(code, a, columns, start, out, rows, streams)

    return generated(emit, a, columns, start, out)


def _emit_dots(
    code: Emitter, a: Matrix, columns: Matrix, start: Matrix, out: Matrix, rows: list[Value], streams: list[Value]
) -> None:
    build = code.builder
    sums = [[code.variable(code.zeros) for _ in streams] for _ in rows]

    def add(k: Value, right: int, mask: Value) -> None:
        weights = [columns.load(column, k, 0, right, mask) for column in streams]
        for row, totals in zip(rows, sums, strict=True):
            factors = a.load(row, k, 0, right, mask)
            for weight, total in zip(weights, totals, strict=True):
                build.store(code.multiply_add(factors, weight, build.load(total)), total)

    step = CACHE_LINE // columns.itemsize
    whole = build.and_(a.width, index(-step))
    with code.loop(index(0), whole, step) as k:
        _prefetch(code, columns, streams, k, step)
        for right in range(0, step, code.lanes):
            add(k, right, None)
    with code.loop(whole, a.width, code.lanes) as k:
        add(k, 0, code.first_lanes(build.sub(a.width, k)))
    for row, totals in zip(rows, sums, strict=True):
        for column, total in zip(streams, totals, strict=True):
            result = build.fadd(code.sum_of_lanes(build.load(total)), code.load_number(start.at(index(0), column)))
            code.store_number(result, out.at(row, column))


@intrinsic
def _add_rows(typing: Any, a: Any, b: Any, out: Any) -> Any:
    """For contiguous rows: multiples of one row of each stream at a time are added to `out`, which stays cached."""

    def emit(code: Emitter, a: Matrix, b: Matrix, out: Matrix) -> None:
        build, count = code.builder, _REGISTERS // 2
        span, whole = build.udiv(b.height, index(count)), build.and_(b.width, index(-2 * code.lanes))

        def add(streams: list[Value]) -> None:
            with code.loop(index(0), whole, 2 * code.lanes) as column:
                _prefetch(code, b, streams, column, 2 * code.lanes)
                _emit_rows(code, a, b, out, streams, column, None)
            with code.loop(whole, b.width, code.lanes) as column:
                _emit_rows(code, a, b, out, streams, column, code.first_lanes(build.sub(b.width, column)))

        with code.loop(index(0), span) as first:
            add([build.add(first, build.mul(span, index(stream))) for stream in range(count)])
        with code.loop(build.mul(span, index(count)), b.height) as left_over:
            add([left_over])

    return generated(emit, a, b, out)


def _emit_rows(
    code: Emitter, a: Matrix, b: Matrix, out: Matrix, streams: list[Value], column: Value, mask: Value
) -> None:
    """Two whole vectors of each row, or a masked one."""
    offsets = [0, code.lanes] if mask is None else [0]
    weights = [{right: b.load(k, column, 0, right, mask) for right in offsets} for k in streams]
    with code.loop(index(0), a.height) as row:
        sums = dict.fromkeys(offsets, code.zeros)
        for k, line in zip(streams, weights, strict=True):
            factor = code.load_repeated(a.at(row, k))
            sums = {right: code.multiply_add(factor, line[right], sums[right]) for right in offsets}
        for right, total in sums.items():
            address = out.at(row, column, 0, right)
            code.store(code.builder.fadd(code.load(address, mask), total), address, mask)
