"""Compiling kernels on first use, with a disk cache that is safe under mpiexec, and that can only cost time.

Numba's own cache misses edits to a callee in another file, so the folder is named after a hash of all kernel sources.
Its files are replaced by those of `cache_files`. A file lock around each compilation lets ranks reuse the first
one's work.
"""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import _nrt_python
from numba.extending import register_jitable
from numpy.typing import NDArray

from shardwise.kernels.runtime.cache_files import CacheFiles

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
        except RuntimeError:  # numba can no longer write to any folder
            return dispatcher
        finally:
            numba.config.CACHE_DIR = users_folder
    compile_or_load, lock_path = dispatcher.compile, CACHE / f"{function.__module__}.{function.__qualname__}.lock"

    def compile_alone(signature: Any) -> Any:
        with _locked_if_possible(lock_path):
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


@contextlib.contextmanager
def _locked_if_possible(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)  # a cache may be cleared at any time
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
        yield


class _LeanCache(FunctionCache):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        folder = Path(self.cache_path)
        self._cache_file = CacheFiles(folder, self._impl.filename_base, self._impl.locator.get_source_stamp())
        if folder.parent != CACHE:
            self.disable()  # numba has fallen back on a folder that is not named after the sources

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would import and run its compiler before it loads a kernel, which takes 0.7 s and 50 MB."""
        _expose_runtime()
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, kernel: Any) -> None:
        with contextlib.suppress(OSError):  # the disk is full, or has become read-only
            self._save_overload(signature, kernel)


@cache
def _expose_runtime() -> None:
    """A cached kernel holds all of numba's runtime but these C functions."""
    for name, address in _nrt_python.c_helpers.items():
        llvmlite.binding.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


def _cache_folder() -> Path | None:
    """None if it cannot be written to or locked; kernels are then compiled in every process."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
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
