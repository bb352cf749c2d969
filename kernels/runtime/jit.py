"""Compiling CPU kernels on first use, and marking the functions that kernels of either device may call."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import overload, register_jitable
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
    return register_jitable(**EXACT)(function)


def summing(function: Function) -> Function:
    """Let CPU kernels call a function whose sums may be reordered, without which a sum does not vectorise."""
    return register_jitable(**REORDERED)(function)


def compiled(function: Function) -> Function:
    """Compile a CPU loop with numba, for each set of argument types at its first call, and keep it on disk.

    Use it in place of `numba.njit(cache=True)`, whose cache is not safe when ranks compile at once. The loop is
    compiled again after an edit to its module, or to any that it calls into. It releases the GIL, checks no bounds, and
    divides by zero as NumPy does.
    """
    dispatcher = numba.njit(function, nogil=True, **EXACT)
    KernelCache(dispatcher)
    return dispatcher


def strided(function: Function, reads: int) -> Function:
    """A kernel that is compiled once for all strides. It only reads its first `reads` arguments, which are arrays.

    Numba would compile it anew for each mix of contiguous, transposed and read-only arrays.
    """
    ready: dict[Any, Function] = {}

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        kernel: Any = ready.get(arguments[0].dtype)
        if kernel is None:
            kernel, kinds = compiled(function), map(numba.typeof, arguments)
            kernel.compile(tuple(_any_strides(kind, position < reads) for position, kind in enumerate(kinds)))
            kernel.disable_compile()
            ready[arguments[0].dtype] = kernel
        return kernel(*arguments)

    return run


def _any_strides(kind: Any, readonly: bool) -> Any:
    return numba.types.Array(kind.dtype, kind.ndim, "A", readonly, aligned=False) if hasattr(kind, "ndim") else kind
