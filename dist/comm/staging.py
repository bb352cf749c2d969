"""Collectives on CUDA buffers through pinned host memory, for an MPI library that cannot read them itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardwise.dist import devices
from shardwise.dist.comm.transport import Messages, Transport, exchange_any
from shardwise.dist.layout.mesh import Group
from shardwise.dist.layout.tiling import Array


class Staged:
    """A transport's collectives, for CUDA buffers. What a rank sends to itself stays on its GPU."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.rank = transport, transport.rank

    def all_reduce(self, term: Array, total: Array, group: Group, how: str) -> None:
        with self._buffers([term], [total]) as ((term,), (total,)):
            self._transport.all_reduce(term, total, group, how)

    def all_gather(self, part: Array, whole: Array, counts: Sequence[int], group: Group) -> None:
        with self._buffers([part], [whole]) as ((part,), (whole,)):
            self._transport.all_gather(part, whole, counts, group)

    def reduce_scatter(self, whole: Array, part: Array, counts: Sequence[int], group: Group, how: str) -> None:
        with self._buffers([whole], [part]) as ((whole,), (part,)):
            self._transport.reduce_scatter(whole, part, counts, group, how)

    def all_to_all(self, sends: Messages, receives: Messages) -> None:
        exchange_any(self.rank, sends, receives, self._exchange)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        with self._buffers([data for _, data in sends], [data for _, data in receives]) as (outgoing, incoming):
            self._transport.exchange(_addressed(sends, outgoing), _addressed(receives, incoming))

    @contextmanager
    def _buffers(self, sent: list[Array], received: list[Array]) -> Iterator[tuple[list[Array], list[Array]]]:
        cuda = devices.cuda()
        outgoing = [cuda.pinned(array.shape, array.dtype) for array in sent]
        incoming = [cuda.pinned(array.shape, array.dtype) for array in received]
        for array, copy in zip(sent, outgoing, strict=True):
            array.get(out=copy, blocking=False)  # type: ignore[attr-defined]
        cuda.synchronize()
        yield outgoing, incoming
        for array, copy in zip(received, incoming, strict=True):
            array.set(copy)  # type: ignore[attr-defined]
        cuda.synchronize()  # before the pinned memory goes back to its pool


def _addressed(messages: Messages, buffers: list[Array]) -> Messages:
    return [(peer, buffer) for (peer, _), buffer in zip(messages, buffers, strict=True)]
