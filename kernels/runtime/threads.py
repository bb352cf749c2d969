"""Sharing a loop among threads: as many as BLAS may use, which is this rank's share of the cores.

Compiled loops release the GIL. Numba's own threads are left alone, since `parallel=True` takes several times as long
to compile, and its default layer survives neither a fork nor a second calling thread.
"""

import inspect
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import cache, wraps
from typing import Any

from threadpoolctl import ThreadpoolController

from shardwise.kernels.runtime.jit import Function

SMALLEST_SHARE = 2**19  # elements; for fewer, waking a thread costs more than it saves


def thread_count() -> int:
    # SciPy may load a second BLAS after the limit has been set.
    return min([library.get_num_threads() or 1 for library in _blas_libraries()], default=1)


def threaded(*split: str, weight: int = 1) -> Callable[[Function], Function]:
    """Share a `compiled` loop among this rank's threads, when its arrays are large enough to gain by that.

    Each thread runs the loop on a range of the first dimension. Ranges must not depend on each other, so that the
    result is the same for any number of threads. The loop writes its results to arrays; what it returns is ignored.

    Args:
        split: the names of the parameters to divide. Each is an array, a tuple of arrays or None, but the first
            must be an array. The other arguments go to every thread as they are.
        weight: roughly how many additions the work on one element of that first array is worth.
    """
    if not split or not all(isinstance(name, str) for name in split):
        raise TypeError('threaded takes the names of the parameters to divide, as in @threaded("x", "out")')

    def share(loop: Function) -> Function:
        names = list(inspect.signature(loop).parameters)
        if unknown := [name for name in split if name not in names]:
            raise TypeError(f"threaded: {loop.__name__} has no parameter {unknown[0]}; it has {', '.join(names)}")
        positions = [names.index(name) for name in split]

        @wraps(loop, updated=())
        def run(*arguments: Any) -> None:
            first = arguments[positions[0]]
            shares = first.size * weight // SMALLEST_SHARE
            if shares < 2 or (shares := min(shares, len(first), thread_count())) < 2:
                loop(*arguments)
            else:
                _run_in_shares(loop, arguments, positions, shares)

        return run

    return share


def _run_in_shares(loop: Function, arguments: tuple[Any, ...], positions: list[int], shares: int) -> None:
    offsets = [len(arguments[positions[0]]) * share // shares for share in range(shares + 1)]
    calls = [
        [_part(value, slice(*span)) if position in positions else value for position, value in enumerate(arguments)]
        for span in itertools.pairwise(offsets)
    ]
    run_together(loop, calls)


def run_together(loop: Function, calls: Sequence[Sequence[Any]]) -> None:
    """Call a loop with each of these lists of arguments, in a thread for each."""
    own, *others = calls
    if not threading.main_thread().is_alive():  # the program is exiting, and its workers have gone
        for given in calls:
            loop(*given)
        return
    running = [_workers().submit(loop, *given) for given in others]
    try:
        loop(*own)
    finally:
        futures.wait(running)
    for future in running:
        future.result()


def _part(value: Any, span: slice) -> Any:
    if isinstance(value, tuple):
        return tuple([array[span] for array in value])
    return None if value is None else value[span]


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _workers() -> futures.Executor:
    return futures.ThreadPoolExecutor(os.cpu_count(), "shardwise")  # whose import fails once the program is exiting


os.register_at_fork(after_in_child=_workers.cache_clear)
