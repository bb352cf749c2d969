"""The product of float32 rows with a bfloat16 matrix on Intel's matrix unit (AMX), at float32's precision.

The unit multiplies bfloat16 numbers exactly, and adds the products in float32. A float32 has 24 significant bits and a
bfloat16 has 8, so each activation is exactly the sum of three bfloat16 *terms*:

    a @ b = high @ b + middle @ b + low @ b

The unit is 16 times as wide as the vector units, so three products there are faster than one here. It treats subnormal
numbers as zero, and an infinity turns into NaN on the way, so the caller is told of any NaN in the result.
Rows that are bfloat16 already, as under autocast, are their own single term.

A *tile* is a register of 16 lines of 64 bytes. The unit takes the depth in *steps* of 32:

    tiles 0 to 3   the sums for 32 rows and 32 columns
    tiles 4 and 5  one term of 16 rows each; a line is a row's 32 numbers of this step
    tiles 6 and 7  16 columns of `b` each; line i has, for each column, the pair of its entries 2i and 2i + 1
"""

import ctypes
import functools
import itertools
import os
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from shardwise.kernels.cpu.vectors import FEATURES, VECTOR_BYTES, Emitter, Matrix, Value, aligned, generated, index
from shardwise.kernels.runtime.jit import EXACT, Array, inlined

_LINES, _STEP, _SIDE, _TERMS = 16, 32, 32, 3
_TILE = _LINES * 16  # buffers count in float32, and so in pairs of bfloat16
# The side of a packed block of `b`, which stays in the second-level cache while all the rows pass by.
_BLOCK = 512

_NEEDED = {"amx-tile", "amx-bf16", "avx512bw"}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Palette 1, and then the bytes in a line and the lines of each of the eight tiles.
_CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[_LINES] * 8, *[0] * 8])


@functools.cache
def is_usable() -> bool:
    """Linux lets a process use the unit once it has asked."""
    if (setting := os.environ.get("SHARDWISE_AMX") or "1") not in ("0", "1"):
        raise ValueError(f"SHARDWISE_AMX must be 0 or 1; got {setting!r}")
    if setting == "0" or sys.platform != "linux" or VECTOR_BYTES != 64 or not _NEEDED <= FEATURES:
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0)


@inlined
def buffers(like: Array) -> tuple[Array, Array, Array]:
    """Scratch space for `multiply`: a block of `b`, the terms of 32 rows, and their sums."""
    steps = _BLOCK // _STEP
    packed = aligned(_BLOCK // _SIDE, steps * 2 * _TILE + 16, like)  # a line more, to spread over the cache's sets
    return packed, aligned(steps, _TERMS * 2 * _TILE, like), aligned(_SIDE, _SIDE, like)


@register_jitable(**EXACT, _nrt=False)
def multiply(a: Array, b: Array, start: Array, out: Array, following: Array, scratch: tuple[Array, ...]) -> bool:
    """`out = start + a @ b`, where `start` is one row. Returns whether the result is free of NaN, and so right.

    `b` holds the bits of bfloat16, in contiguous rows or columns, and so may `a`. The others have contiguous rows.
    `following` is the next call's `b`, whose first block is prefetched.
    """
    packed, terms, sums = scratch
    has_nan, by_columns, (depth, width) = False, b.strides[0] == b.itemsize, b.shape
    _configure(sums)
    for left in range(0, width, _BLOCK):
        for first in range(0, max(depth, 1), _BLOCK):
            steps, columns = slice(first, first + _BLOCK), slice(left, left + _BLOCK)
            if by_columns:
                _pack_columns(b[steps, columns], packed)
            else:
                _pack_rows(b[steps, columns], packed)
            later = b[steps.stop :, left:] if steps.stop < depth else b[:, columns.stop :]
            later = (later if later.size else following)[:_BLOCK, :_BLOCK]
            later = later.T if by_columns else later
            for top in range(0, len(a), _SIDE):
                rows, result = a[top : top + _SIDE, steps], out[top : top + _SIDE, columns]
                _split(rows, terms)
                earlier = result if first else start[:, columns]
                has_nan |= _multiply_packed(
                    rows, terms, packed, sums, earlier, result, later[2 * top : 2 * (top + _SIDE)]
                )
    _release(sums)
    return not has_nan


def _instruction(code: Emitter, name: str, *operands: int | Value) -> None:
    """Integers are the numbers of tiles."""
    code.call(f"llvm.x86.{name}", ir.VoidType(), *(ir.IntType(8)(x) if isinstance(x, int) else x for x in operands))


def _steps(code: Emitter, depth: Value) -> Value:
    return code.builder.udiv(code.builder.add(depth, index(_STEP - 1)), index(_STEP))


@intrinsic
def _configure(typing: Any, space: Any) -> Any:
    def emit(code: Emitter, space: Matrix) -> None:
        address = space.at(index(0), index(0))
        configuration = ir.VectorType(ir.IntType(8), len(_CONFIGURATION))(list(_CONFIGURATION))
        code.store(code.builder.bitcast(configuration, code.vector), address)
        _instruction(code, "ldtilecfg", address)

    return generated(emit, space)


@intrinsic
def _release(typing: Any, like: Any) -> Any:
    """Or the system would save and restore the tiles whenever it switches threads."""
    return generated(lambda code, like: _instruction(code, "tilerelease"), like)


@intrinsic
def _pack_rows(typing: Any, b: Any, packed: Any) -> Any:
    """Row c of `packed` gets columns 32c onwards, as two tiles for each step. The last step is filled with zeros."""

    def emit(code: Emitter, b: Matrix, packed: Matrix) -> None:
        build = code.builder
        with code.loop(index(0), _steps(code, b.height)) as step, code.loop(index(0), index(_LINES)) as line:
            k = build.add(build.mul(step, index(_STEP)), build.mul(line, index(2)))
            place = build.add(build.mul(step, index(2 * _TILE)), build.mul(line, index(code.lanes)))
            exist = [build.icmp_signed("<", build.add(k, index(down)), b.height) for down in (0, 1)]
            with code.loop(index(0), b.width, _SIDE) as column:
                pair = []
                for down, exists in enumerate(exist):
                    mask = code.first_lanes(build.select(exists, build.sub(b.width, column), index(0)), _SIDE)
                    pair.append(code.load_bits(b.at(k, column, down), _SIDE, mask))
                    code.prefetch(b.at(k, column, down + 8), level=2)
                for half in (0, 1):
                    picks = [half * code.lanes + lane // 2 + lane % 2 * _SIDE for lane in range(_SIDE)]
                    address = packed.at(build.udiv(column, index(_SIDE)), place, 0, half * _TILE)
                    code.store(build.bitcast(code.shuffle(pair[0], pair[1], picks), code.vector), address)

    return generated(emit, b, packed)


@intrinsic
def _pack_columns(typing: Any, b: Any, packed: Any) -> Any:
    """The same for contiguous columns, in which the pairs lie together already."""

    def emit(code: Emitter, b: Matrix, packed: Matrix) -> None:
        build, last = code.builder, code.builder.sub(b.width, index(1))
        with code.loop(index(0), b.width, code.lanes) as first, code.loop(index(0), _steps(code, b.height)) as step:
            k = build.mul(step, index(_STEP))
            mask, pairs = code.first_lanes(build.sub(b.height, k), _STEP), []
            for lane in range(code.lanes):
                column = code.smaller(build.add(first, index(lane)), last)
                pairs.append(build.bitcast(code.load_bits(b.at(k, column), _STEP, mask), code.vector))
                code.prefetch(b.at(k, build.add(column, index(code.lanes))), level=2)
            tile = build.add(build.mul(step, index(2)), build.udiv(build.urem(first, index(_SIDE)), index(code.lanes)))
            place = build.udiv(first, index(_SIDE)), build.mul(tile, index(_TILE))
            for line, vector in enumerate(code.transposed(pairs)):
                code.store(vector, packed.at(*place, 0, line * code.lanes))

    return generated(emit, b, packed)


@intrinsic
def _split(typing: Any, a: Any, terms: Any) -> Any:
    """Row s of `terms` gets two tiles for each term of step s. A term is the upper 16 bits of what is left."""

    def emit(code: Emitter, a: Matrix, terms: Matrix) -> None:
        if a.itemsize == 2:
            with code.builder.if_else(a.has_contiguous_rows()) as (by_rows, by_columns):
                with by_rows:
                    _emit_copy_of_rows(code, a, terms)
                with by_columns:
                    _emit_copy_of_columns(code, a, terms)
            return
        build, words = code.builder, ir.VectorType(ir.IntType(32), code.lanes)
        halves, upper = ir.VectorType(ir.IntType(16), _STEP), words([0xFFFF0000] * code.lanes)
        with code.loop(index(0), a.height) as row, code.loop(index(0), _steps(code, a.width)) as step:
            k = build.mul(step, index(_STEP))
            masks = {
                right: code.first_lanes(build.sub(a.width, build.add(k, index(right)))) for right in (0, code.lanes)
            }
            rest = [a.load(row, k, 0, right, mask) for right, mask in masks.items()]
            for term in range(_TERMS):
                first, second = (build.bitcast(x, halves) for x in rest)
                bits = code.shuffle(first, second, list(range(1, 2 * _STEP, 2)))
                address = terms.at(step, build.mul(row, index(code.lanes)), 0, term * 2 * _TILE)
                code.store(build.bitcast(bits, code.vector), address)
                rest = [build.fsub(x, build.bitcast(build.and_(build.bitcast(x, words), upper), x.type)) for x in rest]

    return generated(emit, a, terms)


def _emit_copy_of_rows(code: Emitter, a: Matrix, terms: Matrix) -> None:
    build = code.builder
    with code.loop(index(0), a.height) as row, code.loop(index(0), _steps(code, a.width)) as step:
        k = build.mul(step, index(_STEP))
        bits = code.load_bits(a.at(row, k), _STEP, code.first_lanes(build.sub(a.width, k), _STEP))
        code.store(build.bitcast(bits, code.vector), terms.at(step, build.mul(row, index(code.lanes))))


def _emit_copy_of_columns(code: Emitter, a: Matrix, terms: Matrix) -> None:
    """As for a weight's gradient. Neighbouring columns are paired up, and each tile of pairs is then transposed."""
    build = code.builder
    with code.loop(index(0), _steps(code, a.width)) as step, code.loop(index(0), a.height, _LINES) as top:
        columns = []
        for k in (build.add(build.mul(step, index(_STEP)), index(right)) for right in range(_STEP)):
            count = build.select(build.icmp_signed("<", k, a.width), build.sub(a.height, top), index(0))
            columns.append(code.load_bits(a.at(top, k), _LINES, code.first_lanes(count, _LINES)))
        picks = [lane // 2 + lane % 2 * _LINES for lane in range(_STEP)]
        pairs = [
            build.bitcast(code.shuffle(columns[k], columns[k + 1], picks), code.vector) for k in range(0, _STEP, 2)
        ]
        for line, vector in enumerate(code.transposed(pairs)):
            code.store(vector, terms.at(step, build.mul(top, index(code.lanes)), 0, line * code.lanes))


@intrinsic
def _multiply_packed(typing: Any, a: Any, terms: Any, packed: Any, sums: Any, start: Any, out: Any, later: Any) -> Any:
    """For up to 32 rows, and meanwhile prefetch 64 rows of `later`. Returns whether a result is NaN."""

    def emit(code: Emitter, *matrices: Matrix) -> Value:
        (a, terms, packed, sums, start, out, later), build = matrices, code.builder
        lanes = ir.IntType(code.lanes)
        has_nan = code.variable(lanes(0))
        with code.loop(index(0), out.width, _SIDE) as column:
            with build.if_else(build.icmp_signed("<=", out.height, index(_LINES))) as branches:
                for height, branch in enumerate(branches, 1):
                    with branch:
                        for tile in range(2 * height):
                            _instruction(code, "tilezero", tile)
                        with code.loop(index(0), _steps(code, a.width)) as step:
                            upcoming = _upcoming(code, a, out, later, column, step)
                            _emit_step(
                                code, terms, 1 if a.itemsize == 2 else _TERMS, packed, column, step, height, upcoming
                            )
                        for tile in range(2 * height):
                            address = sums.at(index(0), index(0), tile // 2 * _LINES, tile % 2 * code.lanes)
                            _instruction(code, "tilestored64", tile, address, index(_SIDE * code.itemsize))
            is_shared = build.icmp_signed("==", start.height, index(1))
            with code.loop(index(0), out.height) as row:
                for right in (0, code.lanes):
                    mask = code.first_lanes(build.sub(out.width, build.add(column, index(right))))
                    earlier = start.load(build.select(is_shared, index(0), row), column, 0, right, mask)
                    result = build.fadd(sums.load(row, index(0), 0, right, mask), earlier)
                    code.store(result, out.at(row, column, 0, right), mask)
                    found = build.bitcast(build.fcmp_unordered("uno", result, result), lanes)
                    build.store(build.or_(build.load(has_nan), found), has_nan)
        return build.icmp_unsigned("!=", build.load(has_nan), lanes(0))

    return generated(emit, a, terms, packed, sums, start, out, later, result=types.boolean)


def _upcoming(code: Emitter, a: Matrix, out: Matrix, later: Matrix, column: Value, step: Value) -> list[Value]:
    """An address to prefetch beside each product of a step. The unit is so fast that any wait for memory would show.

    The 16 steps of these columns cover their part of `out`. With those of the block's other columns they cover the
    next 32 rows of `a`, and 64 rows of `later`.
    """
    build, k = code.builder, code.builder.mul(step, index(_STEP))
    of_a, of_later, last = (
        build.udiv(column, index(16)),
        build.udiv(column, index(8)),
        build.sub(later.height, index(1)),
    )
    pairs = list(itertools.product((0, 1), (0, code.lanes)))
    ahead = [a.at(of_a, k, _SIDE + down, right) for down, right in pairs]
    if a.itemsize == 2:  # whose rows have half as many lines, and which may have contiguous columns instead
        across = [a.at(index(_SIDE), build.add(k, build.add(of_a, index(right)))) for right in (0, 1)]
        ahead = [build.select(a.has_contiguous_rows(), *either) for either in zip(ahead[::2], across, strict=True)]
    return [
        *(out.at(build.mul(step, index(2)), column, down, right) for down, right in pairs),
        *ahead,
        *(later.at(code.smaller(build.add(of_later, index(down)), last), k) for down in range(4)),
    ]


def _emit_step(
    code: Emitter,
    terms: Matrix,
    count: int,
    packed: Matrix,
    column: Value,
    step: Value,
    height: int,
    upcoming: list[Value],
) -> None:
    """For `count` terms of `height` tiles by two. Loads come late: each waits for the products that read its tile."""
    build, line = code.builder, index(VECTOR_BYTES)
    weights = build.udiv(column, index(_SIDE)), build.mul(step, index(2 * _TILE))
    for turn, (term, down, right) in enumerate(itertools.product(range(count), range(height), (0, 1))):
        if not right:
            _instruction(code, "tileloadd64", 4 + down, terms.at(step, index(0), 0, (2 * term + down) * _TILE), line)
        if not term and not down:
            _instruction(code, "tileloaddt164", 6 + right, packed.at(*weights, 0, right * _TILE), line)
        _instruction(code, "tdpbf16ps", 2 * down + right, 4 + down, 6 + right)
        for address in upcoming[turn :: 4 * count]:
            code.prefetch(address, level=2)
