"""Running several elementwise loops in one pass over memory.

Each loop runs on a block while the block is in the first-level cache, so a result that only later loops read never
reaches memory. They are the loops that the ops run by themselves, so nothing is compiled, and no bit changes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shardwise.kernels.cpu.vectors import CACHE_LINE
from shardwise.kernels.runtime.jit import Array, compiled
from shardwise.kernels.runtime.threads import threaded

_BLOCK = 1024  # elements
_MOST_ARRAYS = 4  # of one loop, with its output


def run(calls: Sequence[tuple[int, Sequence[int]]], values: Sequence[Array | None], height: int, width: int) -> None:
    """Make each call, of a `c_loop` on some of `values`, the last of which is its output.

    A value is a C-contiguous matrix that broadcasts to [height, width], or None for a result that is not to be kept.
    """
    table = np.zeros((len(calls), 2 + _MOST_ARRAYS), np.intp)
    for row, (loop, arguments) in zip(table, calls, strict=True):
        row[: 2 + len(arguments)] = loop, len(arguments), *arguments
    # The address, and the bytes to the next row and column.
    places = [
        (0, 0, 0) if x is None else (x.ctypes.data, x.strides[0] * (len(x) > 1), x.itemsize * (x.shape[1] > 1))
        for x in values
    ]
    _run(np.arange(height * -(-width // _BLOCK)), table, np.array(places, np.intp), width)


@intrinsic
def _call(typing: Any, loop: Any, data: Any, steps: Any, size: Any) -> Any:
    """Call the `c_loop` at the address `loop`. Its two arrays are given by their addresses too."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [*(builder.inttoptr(address, address.type.as_pointer()) for address in values[1:3]), values[3]]
        function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), arguments)
        return context.get_dummy_value()

    return types.none(*[types.intp] * 4), generate


@threaded("blocks", weight=_BLOCK)
@compiled
def _run(blocks: Array, table: Array, places: Array, width: int) -> None:
    room, in_a_row = 8 * _BLOCK, -(-width // _BLOCK)
    scratch, frame = np.empty(len(places) * room + CACHE_LINE, np.uint8), np.empty((2, _MOST_ARRAYS), np.intp)
    spare = np.intp(scratch.ctypes.data) + -np.intp(scratch.ctypes.data) % CACHE_LINE
    data, steps = np.intp(frame.ctypes.data), np.intp(frame.ctypes.data) + frame.strides[0]
    for block in blocks:
        row, first = block // in_a_row, block % in_a_row * _BLOCK
        for call in range(len(table)):
            for position in range(table[call, 1]):
                value = table[call, 2 + position]
                address, down, right = places[value, 0], places[value, 1], places[value, 2]
                frame[0, position] = address + row * down + first * right if address else spare + value * room
                frame[1, position] = right > 0 or not address
            _call(table[call, 0], data, steps, min(_BLOCK, width - first))
    scratch[0] = frame[0, 0] = 0  # or numba would free them after their last use by name, above
