"""Emitting LLVM's vector instructions, for the few loops that it cannot be coaxed into vectorising well."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils

Value = Any  # in the code that is being generated


def _features() -> set[str]:
    """Those that numba compiles for."""
    chosen = numba.config.CPU_FEATURES
    listed = llvmlite.binding.get_host_cpu_features().flatten() if chosen is None else chosen
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


FEATURES = _features()
VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16

_INDEX, _LANE, _ADDRESS = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()


def index(number: int) -> Value:
    return _INDEX(number)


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
        return self.builder.shuffle_vector(x, y, ir.VectorType(_LANE, self.lanes)(picks))

    def repeated(self, value: Value) -> Value:
        blank = ir.VectorType(value.type, self.lanes)(ir.Undefined)
        return self.shuffle(self.builder.insert_element(blank, value, _LANE(0)), blank, [0] * self.lanes)

    def first_lanes(self, count: Value) -> Value:
        """A mask. `count` may be negative, or more than there are."""
        numbers = ir.VectorType(_LANE, self.lanes)(list(range(self.lanes)))
        return self.builder.icmp_signed("<", numbers, self.repeated(self.builder.trunc(count, _LANE)))

    def load(self, address: Value, mask: Value = None) -> Value:
        """Lanes outside the mask are zero, and are not read."""
        pointer = self.builder.bitcast(address, self.vector.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=1)
        return self.call(f"llvm.masked.load.{self._suffix}.p0", self.vector, pointer, _LANE(1), mask, self.zeros)

    def store(self, value: Value, address: Value, mask: Value = None) -> None:
        pointer = self.builder.bitcast(address, self.vector.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self.call(f"llvm.masked.store.{self._suffix}.p0", ir.VoidType(), value, pointer, _LANE(1), mask)

    def load_repeated(self, address: Value) -> Value:
        return self.repeated(self.builder.load(self.builder.bitcast(address, self.element.as_pointer()), align=1))

    def prefetch(self, address: Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), address, _LANE(0), _LANE(3), _LANE(1))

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
        self._builder, self._itemsize = emitter.builder, emitter.itemsize
        array = emitter.context.make_array(kind)(emitter.context, emitter.builder, value)
        self._data = self._builder.bitcast(array.data, _ADDRESS)
        self.height, self.width = cgutils.unpack_tuple(self._builder, array.shape)
        self._strides = cgutils.unpack_tuple(self._builder, array.strides)

    def at(self, row: Value, column: Value, down: int = 0, right: int = 0) -> Value:
        """The address of an element. To go `right` of it, the row must be contiguous."""
        build = self._builder
        offsets = build.mul(build.add(row, index(down)), self._strides[0]), build.mul(column, self._strides[1])
        return build.gep(build.gep(build.gep(self._data, offsets[:1]), offsets[1:]), [index(right * self._itemsize)])
