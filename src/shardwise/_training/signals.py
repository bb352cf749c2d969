"""Stopping at one and the same step on all ranks, when a signal reaches any of them."""

import signal
from typing import Any, Self

import numpy as np

from shardwise.dist.comm.collectives import all_reduce
from shardwise.dist.layout.tiling import Piece, Tiling
from shardwise.dist.runtime.world import ranks_of


class StopSignal:
    """Within `with StopSignal() as stop:`, SIGTERM, or the given signals, no longer end the process but are noted."""

    def __init__(self, *signals: int) -> None:
        self._signals, self._seen = signals or (signal.SIGTERM,), False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._note) for number in self._signals}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def received(self) -> bool:
        """Whether any rank has had the signal. Every rank of the job must call it, and all get the same answer."""
        seen = np.array([self._seen], np.int32)
        return bool(all_reduce(seen, ranks_of(None), Piece(seen, Tiling.of(None, seen.shape), seen.dtype)))

    def _note(self, number: int, frame: object) -> None:
        self._seen = True
