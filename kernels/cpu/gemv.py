"""The product of a few rows with a matrix, as in generating text.

Its time is that of reading the matrix from memory. So nothing is packed: the matrix is read once, in the order in which
it lies, and what comes next is prefetched.
"""

from typing import Any

from numba.extending import intrinsic

from shardwise.kernels.cpu.vectors import CACHE_LINE, VECTOR_BYTES, Emitter, Matrix, Value, generated, index
from shardwise.kernels.runtime.jit import Array, inlined

MOST_ROWS = 8
_AHEAD = 8  # rows or columns
_REGISTERS = 16 if VECTOR_BYTES == 64 else 8  # that hold sums or weights; half of those that there are


@inlined
def multiply(a: Array, b: Array, start: Array, out: Array) -> None:
    """`out = start + a @ b`, where `a` has 1 to `MOST_ROWS` rows, and `start` has one.

    `b` must have contiguous rows or columns, and may hold the bits of 16-bit floats. The others have contiguous rows.
    """
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            out[row, column] = start[0, column]
    if b.strides[0] == b.itemsize:
        _add_dots(a, b, out)
    else:
        _add_rows(a, b, out)


@intrinsic
def _add_dots(typing: Any, a: Any, b: Any, out: Any) -> Any:
    """For contiguous columns: the dot products of all the rows of `a` with a few columns at a time."""

    def emit(code: Emitter, a: Matrix, b: Matrix, out: Matrix) -> None:
        build = code.builder
        for height in (2**power for power in range(MOST_ROWS.bit_length())):
            above, within = (
                build.icmp_signed(*test)
                for test in ((">", a.height, index(height // 2)), ("<=", a.height, index(height)))
            )
            with build.if_then(build.and_(above, within)):
                width = min(4, _REGISTERS // height)
                with code.loop(index(0), b.width, width) as first:
                    _emit_dots(code, a, b, out, first, height, width)

    return generated(emit, a, b, out)


def _emit_dots(code: Emitter, a: Matrix, b: Matrix, out: Matrix, first: Value, height: int, width: int) -> None:
    """A tile that reaches beyond the result repeats its last row and column."""
    build = code.builder
    rows = [code.smaller(index(down), build.sub(a.height, index(1))) for down in range(height)]
    columns = [code.smaller(build.add(first, index(right)), build.sub(b.width, index(1))) for right in range(width)]
    sums = {(down, right): code.variable(code.zeros) for down in range(height) for right in range(width)}

    def add(k: Value, mask: Value) -> None:
        weights = [b.load(k, column, mask=mask) for column in columns]
        for down, row in enumerate(rows):
            factors = a.load(row, k, mask=mask)
            for right, weight in enumerate(weights):
                build.store(code.multiply_add(factors, weight, build.load(sums[down, right])), sums[down, right])

    step = CACHE_LINE // b.itemsize
    whole = build.and_(b.height, index(-step))
    with code.loop(index(0), whole, step) as k:
        for column in columns:
            code.prefetch(b.at(k, build.add(column, index(_AHEAD))), level=2)
        for offset in range(0, step, code.lanes):
            add(build.add(k, index(offset)), None)
    with code.loop(whole, b.height, code.lanes) as k:
        add(k, code.first_lanes(build.sub(b.height, k)))
    addresses = [out.at(rows[down], columns[right]) for down, right in sums]
    results = [
        build.fadd(code.load_number(address), code.sum_of_lanes(build.load(total)))
        for address, total in zip(addresses, sums.values(), strict=True)
    ]
    for result, address in zip(results, addresses, strict=True):  # only now, since some addresses are the same
        code.store_number(result, address)


@intrinsic
def _add_rows(typing: Any, a: Any, b: Any, out: Any) -> Any:
    """For contiguous rows: multiples of a few of them at a time are added to `out`, which stays in the cache."""

    def emit(code: Emitter, a: Matrix, b: Matrix, out: Matrix) -> None:
        build, done = code.builder, index(0)
        whole = build.and_(b.width, index(-2 * code.lanes))
        for depth in (_REGISTERS // 2, 1):
            end = build.and_(b.height, index(-depth))
            with code.loop(done, end, depth) as k:
                with code.loop(index(0), whole, 2 * code.lanes) as column:
                    _emit_rows(code, a, b, out, k, column, depth, None)
                with code.loop(whole, b.width, code.lanes) as column:
                    _emit_rows(code, a, b, out, k, column, depth, code.first_lanes(build.sub(b.width, column)))
            done = end

    return generated(emit, a, b, out)


def _emit_rows(
    code: Emitter, a: Matrix, b: Matrix, out: Matrix, k: Value, column: Value, depth: int, mask: Value
) -> None:
    """Two whole vectors of each row, or a masked one."""
    offsets = [0, code.lanes] if mask is None else [0]
    weights = {(down, right): b.load(k, column, down, right, mask) for down in range(depth) for right in offsets}
    for down, right in weights:
        if right * b.itemsize % CACHE_LINE == 0:
            code.prefetch(b.at(k, column, down + _AHEAD, right), level=2)
    with code.loop(index(0), a.height) as row:
        sums = dict.fromkeys(offsets, code.zeros)
        for down in range(depth):
            factor = code.load_repeated(a.at(row, k, 0, down))
            sums = {right: code.multiply_add(factor, weights[down, right], sums[right]) for right in offsets}
        for right, total in sums.items():
            address = out.at(row, column, 0, right)
            code.store(code.builder.fadd(code.load(address, mask), total), address, mask)
