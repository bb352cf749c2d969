"""Ranks simulated by threads, over the real dispatcher and reshard code."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable

from shardwise.dist.comm.transport import Messages, Transport
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.world import use_transport


class Stuck(RuntimeError):
    """A rank waits for a message that no rank is left to send."""


class _Network:
    def __init__(self, size: int) -> None:
        self.changed = threading.Condition()
        self.mail: defaultdict[tuple[int, int], deque[Array]] = defaultdict(deque)  # by (sender, receiver)
        self.running = set(range(size))
        self.awaited: dict[int, int] = {}

    def is_stuck(self) -> bool:
        return all(rank in self.awaited and not self.mail[self.awaited[rank], rank] for rank in self.running)


class _ThreadTransport(Transport):
    def __init__(self, rank: int, size: int, network: _Network) -> None:
        super().__init__(rank, size)
        self._network = network

    def exchange(self, sends: Messages, receives: Messages) -> None:
        network = self._network
        with network.changed:
            for peer, buffer in sends:
                network.mail[self.rank, peer].append(buffer.copy())
            network.changed.notify_all()
            for peer, buffer in receives:
                box = network.mail[peer, self.rank]
                network.awaited[self.rank] = peer
                while not box:
                    if network.is_stuck():
                        raise Stuck(f"rank {self.rank} waits for rank {peer}, which will never answer")
                    network.changed.wait()
                del network.awaited[self.rank]
                message = box.popleft()
                if (message.size, message.dtype) != (buffer.size, buffer.dtype):
                    raise RuntimeError(
                        f"rank {peer} sent {message.size} of {message.dtype}, "
                        f"but rank {self.rank} expects {buffer.size} of {buffer.dtype}"
                    )
                buffer[...] = message.reshape(buffer.shape)


def simulate(size: int, program: Callable[[], object]) -> None:
    """Run `program` once as each rank of a job. It raises the lowest rank's error, rather than one that that caused."""
    network = _Network(size)
    errors: dict[int, BaseException] = {}

    def run(rank: int) -> None:
        try:
            # One rank runs at a time, until it waits: numba's CUDA simulator cannot run two kernels at once.
            with use_transport(_ThreadTransport(rank, size, network)), network.changed:
                program()
        except BaseException as error:
            errors[rank] = error
        finally:
            with network.changed:
                network.running.remove(rank)
                network.changed.notify_all()

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors, key=lambda rank: (isinstance(errors[rank], Stuck), rank))]
