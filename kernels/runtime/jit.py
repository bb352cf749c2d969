"""Compiling CPU kernels on first use, and marking the functions that kernels of either device may call."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable
from numpy.typing import NDArray

from shardwise.kernels.runtime.cache import KernelCache

Array = NDArray[Any]
Function = Callable[..., Any]

# No flag that assumes finite values: NaN and infinity must propagate as they do in NumPy.
EXACT = {"error_model": "numpy", "fastmath": {"contract"}}
REORDERED = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
# Fast-math flags are left to be inherited: on a GPU, any of them would make division approximate.
INLINED = {"error_model": "numpy", "forceinline": True}


def inlined(function: Function) -> Function:
    """A function for kernels of either device to call."""
    return register_jitable(**INLINED)(function)


def outlined(function: Function) -> Function:
    """As `inlined`, for a function too large to be worth a copy in each caller."""
    return register_jitable(**EXACT)(function)


def summing(function: Function) -> Function:
    """As `inlined`, for a loop whose sums may be reordered, without which they do not vectorise."""
    return register_jitable(**REORDERED)(function)


def compiled(function: Function) -> Function:
    """A CPU kernel, compiled for each set of argument types at its first call, and kept in the disk cache."""
    dispatcher = numba.njit(function, nogil=True, **EXACT)
    KernelCache(dispatcher)
    return dispatcher


def strided(function: Function, reads: int) -> Function:
    """A kernel that is compiled once for all strides. It only reads its first `reads` arguments, which are arrays.

    Numba would compile it anew for each mix of contiguous, transposed and read-only arrays.
    """
    ready: dict[Any, Function] = {}

    def run(*arguments: Any) -> None:
        kernel: Any = ready.get(arguments[0].dtype)
        if kernel is None:
            kernel, kinds = compiled(function), map(numba.typeof, arguments)
            kernel.compile(tuple(_any_strides(kind, position < reads) for position, kind in enumerate(kinds)))
            kernel.disable_compile()
            ready[arguments[0].dtype] = kernel
        kernel(*arguments)

    return run


def address_of(kernel: Any, *kinds: Any) -> int:
    """Of the C function that is `kernel` compiled for these numba types."""
    kernel.compile(kinds)
    return numba.types.CompileResultWAP(kernel.overloads[kinds]).__wrapper_address__()


def _any_strides(kind: Any, readonly: bool) -> Any:
    return numba.types.Array(kind.dtype, kind.ndim, "A", readonly, aligned=False) if hasattr(kind, "ndim") else kind
