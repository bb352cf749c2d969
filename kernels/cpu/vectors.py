"""Emitting LLVM's vector instructions, for the few loops that it cannot be coaxed into vectorising well."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding
import ml_dtypes
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from shardwise.kernels.runtime.jit import Array, inlined

Value = Any  # in the code that is being generated


def _features() -> set[str]:
    """Those that numba compiles for."""
    chosen = numba.config.CPU_FEATURES
    listed = llvmlite.binding.get_host_cpu_features().flatten() if chosen is None else chosen
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


FEATURES = _features()
VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
CACHE_LINE = 64

# Numba has no 16-bit floats. Compiled code gets their bits, and tells the two formats apart by the integer's sign.
BITS = {np.dtype(ml_dtypes.bfloat16): np.dtype(np.uint16), np.dtype(np.float16): np.dtype(np.int16)}

_INDEX, _LANE, _ADDRESS = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()


@inlined
def aligned(height: int, width: int, like: Array) -> Array:
    """An empty matrix that starts at a cache line. A vector that straddled two lines would cost two loads."""
    spare = np.empty(height * width + CACHE_LINE, like.dtype)
    first = -np.int64(spare.ctypes.data) % CACHE_LINE // like.itemsize
    return spare[first : first + height * width].reshape(height, width)


def index(number: int) -> Value:
    return _INDEX(number)


def generated(emit: Callable[..., Value], *kinds: Any, result: Any = types.none) -> Any:
    """What an intrinsic returns, if `emit` writes its code and its arguments are matrices of one float dtype.

    Those that it only reads through `Matrix.load` may also hold the `BITS` of 16-bit floats.
    """
    floats = {kind.dtype if isinstance(kind.dtype, types.Float) else types.float32 for kind in kinds}
    if len(floats) > 1:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitter = Emitter(context, builder, *floats)
        value = emit(emitter, *(Matrix(emitter, kind, value) for kind, value in zip(kinds, values, strict=True)))
        return context.get_dummy_value() if value is None else value

    return result(*kinds), generate


class Emitter:
    """Code over vectors of one dtype."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.context, self.builder = context, builder
        self.element, self.itemsize = context.get_data_type(dtype), dtype.bitwidth // 8
        self.lanes = VECTOR_BYTES // self.itemsize
        self.vector = ir.VectorType(self.element, self.lanes)
        self.zeros = self.vector([0] * self.lanes)
        self._suffix = f"v{self.lanes}f{dtype.bitwidth}"

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def multiply_add(self, x: Value, y: Value, z: Value) -> Value:
        return self.call(f"llvm.fmuladd.{self._suffix}", self.vector, x, y, z)

    def shuffle(self, x: Value, y: Value, picks: list[int]) -> Value:
        return self.builder.shuffle_vector(x, y, ir.VectorType(_LANE, len(picks))(picks))

    def repeated(self, value: Value, lanes: int | None = None) -> Value:
        blank = ir.VectorType(value.type, lanes or self.lanes)(ir.Undefined)
        return self.shuffle(self.builder.insert_element(blank, value, _LANE(0)), blank, [0] * blank.type.count)

    def sum_of_lanes(self, vector: Value) -> Value:
        while (half := vector.type.count // 2) > 0:
            vector = self.builder.fadd(*(self.shuffle(vector, vector, [*range(at, at + half)]) for at in (0, half)))
        return self.builder.extract_element(vector, _LANE(0))

    def smaller(self, x: Value, y: Value) -> Value:
        return self.builder.select(self.builder.icmp_signed("<", x, y), x, y)

    def first_lanes(self, count: Value, lanes: int | None = None) -> Value:
        """A mask. `count` may be negative, or more than there are."""
        numbers = ir.VectorType(_LANE, lanes or self.lanes)(list(range(lanes or self.lanes)))
        return self.builder.icmp_signed("<", numbers, self.repeated(self.builder.trunc(count, _LANE), lanes))

    def load(self, address: Value, mask: Value = None) -> Value:
        """Lanes outside the mask are zero, and are not read."""
        pointer = self.builder.bitcast(address, self.vector.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=1)
        return self.call(f"llvm.masked.load.{self._suffix}.p0", self.vector, pointer, _LANE(1), mask, self.zeros)

    def load_bits(self, address: Value, lanes: int, mask: Value = None) -> Value:
        """As `load`, of 16-bit integers."""
        build, kind = self.builder, ir.VectorType(ir.IntType(16), lanes)
        pointer = build.bitcast(address, kind.as_pointer())
        if mask is None:
            return build.load(pointer, align=1)
        masked = f"llvm.masked.load.v{lanes}i16.p0", kind, pointer, _LANE(1), mask, kind([0] * lanes)
        if "avx512bw" in FEATURES:
            return self.call(*masked)
        # Other processors mask such loads with a branch for each lane.
        bits, all_lanes = self.variable(kind([0] * lanes)), ir.IntType(lanes)
        with build.if_else(build.icmp_signed("==", build.bitcast(mask, all_lanes), all_lanes(-1))) as (whole, part):
            with whole:
                build.store(build.load(pointer, align=1), bits)
            with part:
                build.store(self.call(*masked), bits)
        return build.load(bits)

    def from_bfloat16(self, bits: Value) -> Value:
        words = ir.VectorType(_LANE, self.lanes)
        return self.builder.bitcast(self.builder.shl(self.builder.zext(bits, words), self._words(16)), self.vector)

    def from_float16(self, bits: Value) -> Value:
        build, words = self.builder, ir.VectorType(_LANE, self.lanes)
        if FEATURES & {"f16c", "fp-armv8"}:
            return build.fpext(build.bitcast(bits, ir.VectorType(ir.HalfType(), self.lanes)), self.vector)
        # Elsewhere that would call a library. Moved into float32's fields, a finite number is 2 ** 112 too small.
        moved = build.and_(build.shl(build.sext(bits, words), self._words(13)), self._words(0x8FFFE000))
        finite = build.fmul(build.bitcast(moved, self.vector), self.vector([2.0**112] * self.lanes))
        exponent = self._words(0x1F << 23)
        special = build.bitcast(build.or_(moved, self._words(0xFF << 23)), self.vector)
        return build.select(build.icmp_signed("==", build.and_(moved, exponent), exponent), special, finite)

    def _words(self, number: int) -> Value:
        return ir.VectorType(_LANE, self.lanes)([number] * self.lanes)

    def store(self, value: Value, address: Value, mask: Value = None) -> None:
        pointer = self.builder.bitcast(address, self.vector.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self.call(f"llvm.masked.store.{self._suffix}.p0", ir.VoidType(), value, pointer, _LANE(1), mask)

    def load_number(self, address: Value) -> Value:
        return self.builder.load(self.builder.bitcast(address, self.element.as_pointer()), align=1)

    def load_repeated(self, address: Value) -> Value:
        return self.repeated(self.load_number(address))

    def store_number(self, value: Value, address: Value) -> None:
        self.builder.store(value, self.builder.bitcast(address, self.element.as_pointer()), align=1)

    def prefetch(self, address: Value, level: int = 1) -> None:
        """Into the cache of this level. Any address will do, since a prefetch never faults."""
        self.call("llvm.prefetch.p0", ir.VoidType(), address, _LANE(0), _LANE(4 - level), _LANE(1))

    def transposed(self, rows: list[Value]) -> list[Value]:
        """Of a square block. Each round interleaves the upper half of the rows with the lower."""
        half = self.lanes // 2
        picks = [[start + lane // 2 + lane % 2 * self.lanes for lane in range(self.lanes)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [self.shuffle(rows[i], rows[i + half], pick) for i in range(half) for pick in picks]
        return rows

    def variable(self, value: Value) -> Value:
        slot = cgutils.alloca_once(self.builder, value.type)
        self.builder.store(value, slot)
        return slot

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        with cgutils.for_range_slice(self.builder, start, stop, index(step)) as (position, _):
            yield position


class Matrix:
    """A 2-D array in the code that is being generated."""

    def __init__(self, emitter: Emitter, kind: Any, value: Value) -> None:
        self._emitter, self._builder, self._dtype = emitter, emitter.builder, kind.dtype
        self.itemsize = kind.dtype.bitwidth // 8
        array = emitter.context.make_array(kind)(emitter.context, emitter.builder, value)
        self._data = self._builder.bitcast(array.data, _ADDRESS)
        self.height, self.width = cgutils.unpack_tuple(self._builder, array.shape)
        self._strides = cgutils.unpack_tuple(self._builder, array.strides)

    def has_contiguous_rows(self) -> Value:
        return self._builder.icmp_signed("==", self._strides[1], index(self.itemsize))

    def at(self, row: Value, column: Value, down: int = 0, right: int = 0) -> Value:
        """The address of an element. To go `right` of it, the row must be contiguous."""
        build = self._builder
        offsets = build.mul(build.add(row, index(down)), self._strides[0]), build.mul(column, self._strides[1])
        return build.gep(build.gep(build.gep(self._data, offsets[:1]), offsets[1:]), [index(right * self.itemsize)])

    def load(self, row: Value, column: Value, down: int = 0, right: int = 0, mask: Value = None) -> Value:
        """The vector that starts at an element. 16-bit floats are widened."""
        code, address = self._emitter, self.at(row, column, down, right)
        if isinstance(self._dtype, types.Float):
            return code.load(address, mask)
        return (code.from_float16 if self._dtype.signed else code.from_bfloat16)(
            code.load_bits(address, code.lanes, mask)
        )
