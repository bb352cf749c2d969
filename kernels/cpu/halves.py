"""Converting 16-bit floats: inside a loop, a whole array at once, or a cache-sized block at a time.

Results are NumPy's, rounded to the nearest even, except that a NaN may lose its payload. The conversions have no
branch, so a loop that uses them still vectorises.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shardwise.kernels.cpu.vectors import BITS, FEATURES, Value
from shardwise.kernels.runtime.jit import Array, Function, compiled
from shardwise.kernels.runtime.shapes import contiguous
from shardwise.kernels.runtime.threads import threaded

FLOAT32 = np.dtype(np.float32)
_BLOCK = 2**16  # elements; a few such blocks of float32 fit in the second-level cache
_FEWEST = 2**11  # below this, NumPy has finished before a compiled loop has been called
_HAS_FLOAT16 = bool(FEATURES & {"f16c", "fp-armv8"})  # elsewhere, LLVM would call a library for it
_SHORT, _WORD, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()


def _from_bfloat16(build: Any, bits: Value) -> Value:
    return build.bitcast(build.shl(build.zext(bits, _WORD), _WORD(16)), _FLOAT)


def _from_float16(build: Any, bits: Value) -> Value:
    if _HAS_FLOAT16:
        return build.fpext(build.bitcast(bits, ir.HalfType()), _FLOAT)
    # Moved into float32's fields, a finite number is 2 ** 112 too small.
    moved = build.and_(build.shl(build.sext(bits, _WORD), _WORD(13)), _WORD(0x8FFFE000))
    finite = build.fmul(build.bitcast(moved, _FLOAT), _FLOAT(2.0**112))
    is_special = build.icmp_signed("==", build.and_(moved, _WORD(0x1F << 23)), _WORD(0x1F << 23))
    return build.select(is_special, build.bitcast(build.or_(moved, _WORD(0xFF << 23)), _FLOAT), finite)


def _to_even(build: Any, word: Value, dropped: int) -> Value:
    """`word`, plus what makes it round to the nearest even when its lowest bits are dropped."""
    is_odd = build.and_(build.lshr(word, _WORD(dropped)), _WORD(1))
    return build.add(build.add(word, _WORD(2 ** (dropped - 1) - 1)), is_odd)


def _to_bfloat16(build: Any, x: Value) -> Value:
    word = build.bitcast(x, _WORD)
    kept = build.select(build.fcmp_unordered("uno", x, x), build.or_(word, _WORD(1 << 22)), _to_even(build, word, 16))
    return build.trunc(build.lshr(kept, _WORD(16)), _SHORT)


def _to_float16(build: Any, x: Value) -> Value:
    if _HAS_FLOAT16:
        return build.bitcast(build.fptrunc(x, ir.HalfType()), _SHORT)
    word = build.bitcast(x, _WORD)
    size = build.and_(word, _WORD(0x7FFFFFFF))
    bits = build.lshr(_to_even(build, build.sub(size, _WORD(112 << 23)), 13), _WORD(13))
    # Beside 0.5, the last place of a float32 is float16's smallest number. So that sum rounds a subnormal.
    subnormal = build.bitcast(build.fadd(build.bitcast(size, _FLOAT), _FLOAT(0.5)), _WORD)
    bits = build.select(build.icmp_signed("<", size, _WORD(113 << 23)), subnormal, bits)
    bits = build.select(build.icmp_signed(">=", size, _WORD(143 << 23)), _WORD(0x7C00), bits)
    bits = build.select(build.fcmp_unordered("uno", x, x), _WORD(0x7E00), bits)
    return build.trunc(build.or_(bits, build.and_(build.lshr(word, _WORD(16)), _WORD(0x8000))), _SHORT)


def _emitting(emit: Callable[[Any, Value], Value]) -> Function:
    return lambda context, builder, signature, values: emit(builder, values[0])


@intrinsic
def number(typing: Any, x: Any, like: Any) -> Any:
    """`x`; but where `like` is a float, a 16-bit integer stands for the float whose `BITS` it is."""
    if isinstance(like, types.Float) and x in (types.int16, types.uint16):
        return types.float32(x, like), _emitting(_from_float16 if x.signed else _from_bfloat16)
    return x(x, like), _emitting(lambda build, value: value)


@intrinsic
def _widen(typing: Any, bits: Any) -> Any:
    return types.float32(bits), _emitting(_from_float16 if bits.signed else _from_bfloat16)


@intrinsic
def _round_to_float16(typing: Any, x: Any) -> Any:
    return types.int16(types.float32), _emitting(_to_float16)


@intrinsic
def _round_to_bfloat16(typing: Any, x: Any) -> Any:
    return types.uint16(types.float32), _emitting(_to_bfloat16)


def reader(dtype: np.dtype[Any]) -> Any:
    """What compiled code calls on an element of `as_bits(array)` to get its number."""
    return _widen if dtype in BITS else dtype.type


def writer(dtype: np.dtype[Any]) -> Any:
    """The reverse of `reader`."""
    if dtype not in BITS:
        return dtype.type
    return _round_to_float16 if dtype == np.float16 else _round_to_bfloat16


def computed_in(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return FLOAT32 if dtype in BITS else dtype


def as_bits(x: Array) -> Array:
    """An array that numba accepts."""
    return x.view(BITS[x.dtype]) if x.itemsize == 2 and x.dtype in BITS else x


def has_halves(*arrays: Array) -> bool:
    for x in arrays:  # noqa: SIM110  (a generator is slower)
        if x.itemsize == 2 and x.dtype in BITS:
            return True
    return False


def convert(x: Array, out: Array) -> None:
    """`out[...] = x`, for arrays of one shape, with no warning."""
    loop = _converter(x.dtype, out.dtype) if x.size >= _FEWEST else None
    if loop and out.flags.c_contiguous:
        loop(as_bits(contiguous(x)).ravel(), as_bits(out).ravel())
    elif loop and out.flags.f_contiguous:
        convert(x.T, out.T)
    else:
        with np.errstate(all="ignore"):
            out[...] = x


def converted(x: Array, dtype: np.dtype[Any]) -> Array:
    """`x` itself if it has that dtype. A transposed array stays so."""
    if x.dtype == dtype:
        return x
    if x.size < _FEWEST and x.itemsize == 2 and dtype == FLOAT32:  # which cannot warn
        return x.astype(dtype)
    out = np.empty(x.shape, dtype, "F" if x.flags.fnc else "C")
    convert(x, out)
    return out


def widened(x: Array) -> Array:
    """`x`, or a float32 copy if it holds 16-bit floats."""
    return converted(x, FLOAT32) if x.itemsize == 2 and x.dtype in BITS else x


def unrounded(out: Array) -> Array:
    """Where to compute a result that `convert` then puts in `out`, unless it is there already."""
    return np.empty(out.shape, FLOAT32) if has_halves(out) else out


@cache
def _converter(source: np.dtype[Any], target: np.dtype[Any]) -> Function | None:
    if source == target or not computed_in(source) == computed_in(target) == FLOAT32:
        return None
    read, write = reader(source), writer(target)

    def convert_each(x: Array, out: Array) -> None:
        for k in range(x.size):
            out[k] = write(read(x[k]))

    return threaded("x", "out")(compiled(convert_each))


def blocks(x: Array) -> Iterator[slice]:
    """Ranges of the first dimension, whose float32 copies stay in the cache."""
    step = max(1, _BLOCK * len(x) // max(x.size, 1))
    return (slice(first, first + step) for first in range(0, len(x), step))


def by_blocks(work: Function, out: Array, x: Array, *others: Array) -> None:
    """`work(x, *others, out)`, which knows no 16-bit floats, and treats each entry of the first dimension by itself."""
    if has_halves(out, x, *others):
        _by_blocks(work, out, x, others)
    else:
        work(x, *others, out)


@threaded("x", "others", "out", weight=2)
def _by_blocks(work: Function, out: Array, x: Array, others: tuple[Array, ...]) -> None:
    for block in blocks(x):
        result = unrounded(part := out[block])
        work(*[widened(operand[block]) for operand in (x, *others)], result)
        if result is not part:
            convert(result, part)
