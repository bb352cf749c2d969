"""Applying a scalar function of one to three operands, with NumPy's broadcasting.

As with a ufunc, each function is compiled into just one inner loop for each set of dtypes. The dispatcher calls that
loop itself where nothing but a single number broadcasts. Otherwise `_by_rows`, which all functions share, calls it.
So a slice or a broadcast view is read where it lies. The loop widens and rounds 16-bit floats in its registers.
"""

import math
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from shardwise.kernels.cpu import copying, halves
from shardwise.kernels.cpu.vectors import BITS, VECTOR_BYTES
from shardwise.kernels.math import estimates, scalar
from shardwise.kernels.runtime.jit import Array, Function, address_of, compiled, inlined
from shardwise.kernels.runtime.shapes import bits, contiguous, spread
from shardwise.kernels.runtime.threads import threaded

_C_LOOP = types.CPointer(types.voidptr), types.CPointer(types.intp), types.intp
_ONE_ROW = np.array([[0, 1, 1, 1, 1]], np.intp)  # the walk when nothing broadcasts; a length of 0 stands for all
_STRETCH = 256  # elements
_SHORTEST_ROW = 32  # a call for each shorter row costs more than a contiguous copy
_FEWEST_WALKED = 2**16  # elements; for fewer, it is quicker to copy a view, or to spread a number
# With AVX-512, NumPy has vectorised loops of its own for the series.
_ESTIMATES = estimates.DIVISIONS | (estimates.SERIES if VECTOR_BYTES < 64 else {})


def _keeping_sign(rounding: Function) -> Function:
    """Which changes no result. But LLVM would otherwise round in float16, one element at a time."""
    return inlined(lambda x: math.copysign(rounding(x), x))


_ROUNDINGS = {ufunc: _keeping_sign(ufunc) for ufunc in (np.floor, np.ceil, np.trunc, np.rint)}
_ON_SIGN_BIT = {
    scalar.negative: inlined(lambda half: half ^ 0x8000),
    scalar.absolute: inlined(lambda half: half & 0x7FFF),
}


def apply(function: Function, out: Array, *operands: Array) -> None:
    """It computes in the dtype of `out`; or if that is bool, in the operands' common one. Any strides will do."""
    if isinstance(function, np.ufunc):
        _apply_ufunc(function, out, *operands)
        return
    dtypes, starts, is_contiguous, broadcasts = [], [], True, False
    for x in operands:
        dtypes.append(x.dtype)
        broadcasts |= x.shape != out.shape
        if not x.flags.c_contiguous:
            if out.size < _FEWEST_WALKED:
                apply(function, out, *map(contiguous, operands))
                return
            x, is_contiguous = x[(0,) * (x.ndim - 1)][:1], False  # a walk needs only the address
        starts.append(halves.as_bits(x).ravel())
    loop, result = c_loop(function, *dtypes, out.dtype), halves.as_bits(out)
    if is_contiguous and not broadcasts:
        (_unary_in_threads if len(starts) == 1 else _in_threads)(loop, _ONE_ROW, 0, result.ravel(), tuple(starts))
        return
    walk = _walk(out.shape, *[(x.shape, x.strides, x.itemsize) for x in operands])
    if walk is None or not (is_contiguous or walk[0, 0] >= _SHORTEST_ROW):
        apply(function, out, *map(copying.contiguous, operands))
    elif out.size < _FEWEST_WALKED:
        _by_rows(loop, walk, 0, result.ravel(), tuple(starts))
    else:
        rows = result.reshape(-1, walk[0, 0])
        _some_rows(loop, walk, range(len(rows)), rows, tuple(starts))


def _apply_ufunc(ufunc: Function, out: Array, *operands: Array) -> None:
    if ufunc in _ROUNDINGS and halves.has_halves(out):
        apply(_ROUNDINGS[ufunc], out, *operands)
    elif ufunc in _ESTIMATES and all(halves.computed_in(x.dtype) == halves.FLOAT32 for x in (out, *operands)):
        # Not in the loop's registers: LLVM would round straight from float64 to float16, by a function that it lacks.
        with_numpy(partial(_estimate, ufunc), out, *operands)
    else:
        with_numpy(ufunc, out, *operands)


def _estimate(ufunc: Function, *arrays: Array) -> None:
    """The last array is the output. NumPy computes whatever the estimate has left as NaN."""
    *operands, out = arrays
    apply(_ESTIMATES[ufunc], out, *operands)
    if _has_nan(out.ravel()):
        left = np.isnan(out)
        out[left] = ufunc(*[np.broadcast_to(x, out.shape)[left] for x in operands])


@compiled
def _has_nan(x: Array) -> bool:
    found = np.int32(0)
    for k in range(x.size):
        found = np.int32(found | (x[k] != x[k]))
    return bool(found)


def compare(function: Function, out: Array, x: Array, y: Array) -> None:
    # The common dtype of a signed and an unsigned integer may be a float.
    apply(getattr(np, function.__name__) if x.dtype.kind + y.dtype.kind in ("iu", "ui") else function, out, x, y)


@cache
def c_loop(function: Function, *dtypes: np.dtype[Any]) -> int:
    """The address of `void loop(void **data, intptr *steps, intptr size)`. The last dtype and pointer are the output's.

    Each operand's step is 1, or 0 if it is one number for all; but not all are 0. A number is read from a stretch of
    copies, so that one loop serves every mix of arrays and numbers, and all of them round alike.
    """
    if function in _ON_SIGN_BIT and dtypes[0] == dtypes[1] in BITS:
        return c_loop(_ON_SIGN_BIT[function], *[np.dtype(np.uint16)] * 2)
    # Numba has no pointers to booleans.
    kinds = tuple(np.uint8 if dtype.kind == "b" else BITS.get(dtype, dtype).type for dtype in dtypes)
    *given, wanted = map(halves.computed_in, dtypes)
    cast = (np.result_type(*given) if wanted.kind == "b" else wanted).type
    read_x, read_y, read_z, *_ = map(halves.reader, dtypes * 2)
    write = halves.writer(dtypes[-1])

    def of_one(data: Any, steps: Any, size: int) -> None:
        x, out = carray(data[0], size, kinds[0]), carray(data[1], size, kinds[1])
        for k in range(size):
            out[k] = write(function(cast(read_x(x[k]))))

    def of_two(data: Any, steps: Any, size: int) -> None:
        x, y, out = carray(data[0], size, kinds[0]), carray(data[1], size, kinds[1]), carray(data[2], size, kinds[2])
        span = size if steps[0] & steps[1] else _STRETCH
        for start in range(0, size, span):
            a, b, result = _stretch(x, steps[0], start), _stretch(y, steps[1], start), _stretch(out, 1, start)
            for k in range(span if start + span < size else size - start):
                result[k] = write(function(cast(read_x(a[k])), cast(read_y(b[k]))))

    def of_three(data: Any, steps: Any, size: int) -> None:
        x, y, z = carray(data[0], size, kinds[0]), carray(data[1], size, kinds[1]), carray(data[2], size, kinds[2])
        out, span = carray(data[3], size, kinds[3]), size if steps[0] & steps[1] & steps[2] else _STRETCH
        for start in range(0, size, span):
            a, b, c = _stretch(x, steps[0], start), _stretch(y, steps[1], start), _stretch(z, steps[2], start)
            result = _stretch(out, 1, start)
            for k in range(span if start + span < size else size - start):
                result[k] = write(function(cast(read_x(a[k])), cast(read_y(b[k])), cast(read_z(c[k]))))

    return address_of([of_one, of_two, of_three][len(dtypes) - 2], *_C_LOOP, counts_references=True)


def with_numpy(function: Function, out: Array, *operands: Array) -> None:
    """`function(*operands, out)`, which works element by element as a ufunc does, and knows no 16-bit floats."""
    if not halves.has_halves(out, *operands):
        _quietly(function, *operands, out)
        return
    flat = [
        np.broadcast_to(halves.widened(x).ravel(), out.size) if x.size == 1 else spread(x, out.shape).ravel()
        for x in operands
    ]
    halves.by_blocks(partial(_quietly, function), out.ravel(), *flat)


def rounded(x: Array, decimals: int, out: Array) -> None:
    if x.dtype.kind in "iu":
        with np.errstate(all="ignore"):
            out[...] = np.round(x, decimals)
    elif decimals == 0:
        apply(np.rint, out, x)
    else:
        with_numpy(lambda x, out: np.round(x, decimals, out), out, x)


def clip(x: Array, min: Array | None, max: Array | None, out: Array) -> None:
    if min is None or max is None:
        limit, bound = (np.maximum, min) if max is None else (np.minimum, max)
        with_numpy(lambda x, y, out: limit(x, y, out=out, casting="unsafe"), out, x, x if bound is None else bound)
    elif halves.has_halves(out):
        apply(_clipped, out, x, min, max)
    else:
        _quietly(partial(np.clip, casting="unsafe"), x, min, max, out)


@inlined
def _clipped(x: Any, low: Any, high: Any) -> Any:
    return scalar.minimum(scalar.maximum(x, low), high)


def where(condition: Array, x: Array, y: Array, out: Array) -> None:
    operands = condition.astype(bool, copy=False), *[bits(halves.converted(each, out.dtype)) for each in (x, y)]
    if out.size < _FEWEST_WALKED:
        _select(*[spread(each, out.shape).ravel() for each in operands], bits(out.ravel()))
    else:
        apply(scalar.select, bits(out), *operands)


@compiled
def _select(condition: Array, x: Array, y: Array, out: Array) -> None:
    for i in range(out.size):
        if_true, if_false = x[i], y[i]
        out[i] = if_true if condition[i] else if_false


@np.errstate(all="ignore")
def _quietly(function: Function, *arrays: Array) -> None:
    if isinstance(function, np.ufunc):
        function(*arrays[:-1], out=arrays[-1])
    else:
        function(*arrays)


@lru_cache(maxsize=1024)
def _walk(out_shape: tuple[int, ...], *layouts: tuple[tuple[int, ...], tuple[int, ...], int]) -> Array | None:
    """Rows of a length and the step in each operand, innermost first. Dimensions that continue each other are merged.

    A layout is a shape, strides and an item size. Contiguous operands of (4, 5, 6) and (5, 6) give [(30, 1, 1),
    (4, 30, 0)]. It is None unless a `c_loop` can take the innermost steps, as it can those of contiguous operands.
    """
    shapes = [shape for shape, _, _ in layouts]
    if np.broadcast_shapes(*shapes) != out_shape:
        raise ValueError(f"the operands' shapes {shapes} must broadcast to the output's, {out_shape}; mend infer-meta")
    if math.prod(out_shape) < 2:
        return _ONE_ROW
    walk: list[list[int]] = []
    for dim, length in enumerate(reversed(out_shape), start=1):
        if length > 1:
            steps = [own[-dim] // size if dim <= len(own) and shape[-dim] > 1 else 0 for shape, own, size in layouts]
            if walk and [step * walk[-1][0] for step in walk[-1][1:]] == steps:
                walk[-1][0] *= length
            else:
                walk.append([length, *steps])
    return np.array(walk, np.intp) if {*walk[0][1:]} - {0} == {1} else None


@intrinsic
def _stretch(typing: Any, array: Any, step: Any, start: Any) -> Any:
    """A pointer to `array[start]`; or if `step` is 0, to copies of `array[0]` on the stack, made when `start` is 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given, (step, start) = context.make_array(array)(context, builder, values[0]), values[1:]
        copies = cgutils.alloca_once(builder, context.get_data_type(array.dtype), _STRETCH)
        with builder.if_then(cgutils.is_null(builder, builder.or_(step, start))):
            first, most = builder.load(given.data), start.type(_STRETCH)
            count = builder.select(builder.icmp_signed("<", given.nitems, most), given.nitems, most)
            with cgutils.for_range(builder, count) as loop:
                builder.store(first, builder.gep(copies, [loop.index]))
        return builder.select(cgutils.is_null(builder, step), copies, builder.gep(given.data, [start]))

    return types.CPointer(array.dtype)(array, types.intp, types.intp), generate


@intrinsic
def _call(typing: Any, loop: Any, arrays: Any, starts: Any, steps: Any, size: Any) -> Any:
    """Call the `c_loop` at the address `loop`, on `size` elements of each array from its start in `starts` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def data_of(kind: Any, array: Any) -> Any:
            return context.make_array(kind)(context, builder, array).data

        pointers, first = cgutils.alloca_once(builder, cgutils.voidptr_t, len(arrays)), data_of(starts, values[2])
        for i, (kind, array) in enumerate(zip(arrays, cgutils.unpack_tuple(builder, values[1]), strict=True)):
            element = builder.gep(data_of(kind, array), [builder.load(cgutils.gep(builder, first, i))])
            builder.store(builder.bitcast(element, cgutils.voidptr_t), cgutils.gep(builder, pointers, i))
        arguments = [pointers, data_of(steps, values[3]), values[4]]
        function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), arguments)
        return context.get_dummy_value()

    return types.none(loop, arrays, starts, steps, size), generate


@compiled
def _by_rows(loop: int, walk: Array, first: int, out: Array, operands: tuple[Array, ...]) -> None:
    """`out` starts at the row `first` of the walk."""
    length, count = walk[0, 0] or max(out.size, 1), len(operands)
    arrays, steps, starts = operands + (out,), walk[0, 1:], np.empty(count + 1, np.intp)  # noqa: RUF005
    for row in range(out.size // length):
        for i in range(count):
            starts[i] = 0
        starts[count], rest = row * length, first + row
        for dim in range(1, len(walk)):
            index, rest = rest % walk[dim, 0], rest // walk[dim, 0]
            for i in range(count):
                starts[i] += index * walk[dim, i + 1]
        _call(loop, arrays, starts, steps, length)


@threaded("out", "rows")
def _some_rows(loop: int, walk: Array, rows: range, out: Array, operands: tuple[Array, ...]) -> None:
    _by_rows(loop, walk, rows.start, out.ravel(), operands)


_in_threads = threaded("out", "operands")(_by_rows)
_unary_in_threads = threaded("out", "operands", weight=2)(_by_rows)  # such as exp, which costs more than reading
