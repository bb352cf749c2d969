"""Compiling CPU kernels on first use, and marking the functions that kernels of either device may call."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable
from numpy.typing import NDArray

from shardwise.kernels.runtime.cache import KernelCache

Array = NDArray[Any]
"""For annotations: a NumPy array in a CPU kernel, and a CuPy array in a CUDA kernel."""

Function = Callable[..., Any]

# No flag that assumes finite values: NaN and infinity must propagate as they do in NumPy.
EXACT = {"error_model": "numpy", "fastmath": {"contract"}}
REORDERED = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
# Fast-math flags are left to be inherited: on a GPU, any of them would make division approximate.
INLINED = {"error_model": "numpy", "forceinline": True}

_inlined: set[Function] = set()
_addressed: list[Function] = []  # an address is valid for as long as its kernel lives


def inlined(function: Function) -> Function:
    """Let kernels of either device call a function. It is compiled into each caller, and stays callable from Python."""
    return function if function in _inlined else overloaded(function, lambda *kinds, **named: function, strict=False)


def overloaded(function: Function, choose: Function, strict: bool = True) -> Function:
    """As `inlined`, but what kernels call is the function that `choose` returns for the types of the arguments."""
    overload(function, jit_options=INLINED, strict=strict)(choose)
    _inlined.add(function)
    return function


def outlined(function: Function) -> Function:
    """As `inlined`, for a function too large to be worth a copy in each caller."""
    return register_jitable(**EXACT, no_cfunc_wrapper=True)(function)


def summing(function: Function) -> Function:
    """Let CPU kernels call a function whose sums may be reordered, without which a sum does not vectorise."""
    return register_jitable(**REORDERED, no_cfunc_wrapper=True)(function)


def compiled(function: Function) -> Function:
    """Compile a CPU loop with numba, for each set of argument types at its first call, and keep it on disk.

    Use it in place of `numba.njit(cache=True)`, whose cache is not safe when ranks compile at once. The loop is
    compiled again after an edit to its module, or to any that it calls into. It releases the GIL, checks no bounds, and
    divides by zero as NumPy does.
    """
    return _cached(function, nogil=True, no_cfunc_wrapper=True)


def _cached(function: Function, **options: bool) -> Any:
    dispatcher = numba.njit(function, **EXACT, **options)
    KernelCache(dispatcher)
    return dispatcher


def address_of(function: Function, *kinds: Any, counts_references: bool = False) -> int:
    """Compile a function for these numba types, for kernels to `call_at`. It must return nothing.

    Numba would optimise and compile a callee again within each kernel, which for a large one takes seconds. Unless it
    `counts_references`, which costs each slice an atomic operation, it can make no array.
    """
    kernel = _cached(function, no_cpython_wrapper=True, _nrt=counts_references)
    kernel.compile(kinds)
    _addressed.append(kernel)
    return types.CompileResultWAP(kernel.overloads[kinds]).__wrapper_address__()


def any_matrix(dtype: Any) -> Any:
    """The numba type of a 2-D array with any strides."""
    return types.Array(numba.from_dtype(dtype), 2, "A", aligned=False)


@intrinsic
def call_at(typing: Any, address: Any, arguments: Any) -> Any:
    """Call what `address_of` gave with a tuple of arguments. Arrays may differ from its types in their layout only."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[1])
        function = ir.FunctionType(context.get_value_type(types.none), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), given)
        return context.get_dummy_value()

    return types.none(address, arguments), generate


def strided(function: Function, reads: int) -> Function:
    """A kernel that is compiled once for all strides. It only reads its first `reads` arguments, which are arrays.

    The dtypes of the first two must decide all the other types. Numba would compile it anew for each mix of contiguous,
    transposed and read-only arrays.
    """
    ready: dict[Any, Function] = {}

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        kernel: Any = ready.get(dtypes := (arguments[0].dtype, arguments[1].dtype))
        if kernel is None:
            kernel, kinds = compiled(function), map(numba.typeof, arguments)
            kernel.compile(tuple(_any_strides(kind, position < reads) for position, kind in enumerate(kinds)))
            kernel.disable_compile()
            ready[dtypes] = kernel
        return kernel(*arguments)

    return run


def _any_strides(kind: Any, readonly: bool) -> Any:
    return types.Array(kind.dtype, kind.ndim, "A", readonly, aligned=False) if hasattr(kind, "ndim") else kind
