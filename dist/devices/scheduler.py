"""Running a block of CUDA threads in numba's simulator, one thread at a time.

Numba starts a Python thread for each CUDA thread and polls them all, which costs far more than a small kernel does.
Here each CUDA thread runs until it ends or reaches a barrier, and only one that waits at a barrier keeps a Python
thread. A kernel with no barrier therefore runs in its caller's thread.
"""

import itertools
import random
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Index(NamedTuple):
    x: int
    y: int
    z: int


def install_scheduler() -> None:
    from numba.cuda.simulator import kernel

    kernel.BlockManager = Block


def is_in_kernel() -> bool:
    return hasattr(threading.current_thread(), "threadIdx")


class Block:
    """Takes the place of the simulator's `BlockManager`, and has its interface."""

    def __init__(self, kernel: Callable[..., None], grid_dim: Any, block_dim: Any, debug: bool) -> None:
        self._kernel, self._size, self._debug = kernel, Index(*block_dim), debug
        self._unstarted = deque(itertools.starmap(Index, itertools.product(*map(range, block_dim))))
        # A waiting thread is known by the lock that it tries to acquire.
        self._at_barrier: list[threading.Lock] = []
        self._past_barrier: list[threading.Lock] = []
        self._finished = _held_lock()
        self._order: random.Random | None = None
        self._votes: list[bool] = []
        self._error: Exception | None = None

    def run(self, index: tuple[int, int, int], *arguments: Any) -> None:
        self._index, self._arguments = Index(*index), arguments
        self._run_unstarted()
        self._finished.acquire()
        if self._error is not None:
            raise self._error

    def _run_unstarted(self) -> None:
        # The simulator's `cuda` module looks for all of these on the current Python thread.
        thread = vars(threading.current_thread())
        intrinsics = {
            "blockIdx": self._index,
            "threadIdx": None,
            "thread_id": None,
            "syncthreads": self._barrier,
            "syncthreads_count": lambda vote: sum(self._barrier(vote)),
            "syncthreads_and": lambda vote: int(all(self._barrier(vote))),
            "syncthreads_or": lambda vote: int(any(self._barrier(vote))),
        }
        thread |= intrinsics
        try:
            with np.errstate(all="ignore", divide="raise" if self._debug else "ignore"):  # as on a GPU
                while self._unstarted:
                    thread["threadIdx"] = x, y, z = self._unstarted.popleft()
                    thread["thread_id"] = x + self._size.x * (y + self._size.y * z)
                    self._kernel(*self._arguments)
        except Exception as error:
            if self._error is None:
                error.add_note(f"in CUDA thread {tuple(thread['threadIdx'])} of block {tuple(self._index)}")
                self._error = error
            self._unstarted.clear()
        finally:
            for name in intrinsics:
                del thread[name]
        self._pass_turn()

    def _barrier(self, vote: Any = False) -> list[bool]:
        """Returns the votes of all threads that came."""
        votes, turn = self._votes, _held_lock()
        votes.append(bool(vote))
        self._at_barrier.append(turn)
        self._pass_turn()
        turn.acquire()
        if self._error is not None:
            raise RuntimeError("another thread of the block has failed")
        return votes

    def _pass_turn(self) -> None:
        if self._unstarted:
            threading.Thread(target=self._run_unstarted, daemon=True).start()
            return
        if self._at_barrier and not self._past_barrier:
            self._past_barrier, self._at_barrier, self._votes = self._at_barrier, [], []
            # Any fixed order would hide some missing barriers. The seed makes each launch repeatable.
            self._order = self._order or random.Random(hash(self._index))
            self._order.shuffle(self._past_barrier)
        (self._past_barrier.pop() if self._past_barrier else self._finished).release()


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock
