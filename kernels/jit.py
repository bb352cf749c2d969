"""Compiling kernels on first use, with a disk cache that is safe under mpiexec.

Numba's own cache has two faults here. It misses edits to a callee in another file, so the folder is named after a
hash of all kernel sources. And it numbers its files without a lock, so that ranks compiling at once can later load
each other's code; hence a file lock around each compilation, which also lets ranks reuse the first one's work.
"""

import fcntl
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import _nrt_python
from numba.extending import register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]
Function = Callable[..., Any]

# No flag that assumes finite values: NaN and infinity must propagate as they do in NumPy.
EXACT = {"error_model": "numpy", "fastmath": {"contract"}}
REORDERED = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
# Fast-math flags are left to be inherited: on a GPU, any of them would make division approximate.
INLINED = {"error_model": "numpy", "forceinline": True}

_borrowing_config = threading.Lock()  # a kernel's threads may all ask for it at once


def inlined(function: Function) -> Function:
    """A function for kernels of either device to call. Unlike with `njit`, one that closes over it can be cached."""
    return register_jitable(**INLINED)(function)


def outlined(function: Function) -> Function:
    """As `inlined`, for a function too large to be worth a copy in each caller."""
    return register_jitable(**EXACT)(function)


def summing(function: Function) -> Function:
    """As `inlined`, for a loop whose sums may be reordered, without which they do not vectorise."""
    return register_jitable(**REORDERED)(function)


def compiled(function: Function, variant: str = "") -> Function:
    """A kernel. Closures made from one definition must differ in `variant`."""
    function.__qualname__ = f"{function.__name__}_{variant}" if variant else function.__name__
    dispatcher = numba.njit(function, nogil=True, **EXACT)
    if CACHE is None:
        return dispatcher
    with _borrowing_config:
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(CACHE)
        try:
            dispatcher._cache = _LeanCache(function)
        finally:
            numba.config.CACHE_DIR = users_folder
    compile_or_load, lock_path = dispatcher.compile, CACHE / f"{function.__module__}.{function.__qualname__}.lock"

    def compile_alone(signature: Any) -> Any:
        lock_path.parent.mkdir(parents=True, exist_ok=True)  # a cache may be cleared at any time
        with lock_path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_or_load(signature)

    dispatcher.compile = compile_alone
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


class _LeanCache(FunctionCache):
    """Numba would import and run its compiler before it loads a kernel, which takes 0.7 s and 50 MB."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        _expose_runtime()
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


@cache
def _expose_runtime() -> None:
    """A cached kernel holds all of numba's runtime but these C functions."""
    for name, address in _nrt_python.c_helpers.items():
        llvmlite.binding.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


def _cache_folder() -> Path | None:
    """None if it cannot be written to or locked; kernels are then compiled in every process."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(root, "shardwise", digest.hexdigest()[:16]).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            fcntl.flock(probe, fcntl.LOCK_EX)
    except OSError:
        return None
    return folder


CACHE = _cache_folder()
