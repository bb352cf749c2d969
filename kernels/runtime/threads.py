"""Sharing a loop among threads: as many as BLAS may use, which is this rank's share of the cores.

Compiled loops release the GIL. Numba's own threads are left alone, since `parallel=True` takes several times as long
to compile, and its default layer survives neither a fork nor a second calling thread.
"""

import itertools
import os
import threading
from concurrent import futures
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from shardwise.kernels.runtime.jit import Function

SMALLEST_SHARE = 2**19  # elements; for fewer, waking a thread costs more than it saves


def thread_count() -> int:
    # SciPy may load a second BLAS after the limit has been set.
    return min([library.get_num_threads() or 1 for library in _blas_libraries()], default=1)


def threaded(loop: Function, *cut: int, weight: int = 1) -> Function:
    """`loop`, on shares of the first dimension of the arrays, or tuples of arrays, at the positions `cut`.

    `weight` is roughly how many additions the work on an element is worth. Shares must not depend on each other, so
    that the result is the same for any number of threads.
    """

    def run(*arguments: Any) -> None:
        first = arguments[cut[0]]
        shares = first.size * weight // SMALLEST_SHARE
        if shares < 2 or (shares := min(shares, len(first), thread_count())) < 2:
            return loop(*arguments)
        edges = [len(first) * share // shares for share in range(shares + 1)]
        own, *others = (
            [_part(value, slice(*span)) if position in cut else value for position, value in enumerate(arguments)]
            for span in itertools.pairwise(edges)
        )
        if not threading.main_thread().is_alive():  # the program is exiting, and its helpers have gone
            return loop(*arguments)
        running = [_helpers().submit(loop, *given) for given in others]
        try:
            loop(*own)
        finally:
            futures.wait(running)
        for future in running:
            future.result()

    return run


def _part(value: Any, span: slice) -> Any:
    return value[span] if isinstance(value, np.ndarray) else tuple([array[span] for array in value])


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _helpers() -> futures.Executor:
    return futures.ThreadPoolExecutor(os.cpu_count(), "shardwise")  # whose import fails once the program is exiting


os.register_at_fork(after_in_child=_helpers.cache_clear)
