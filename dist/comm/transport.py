"""What carries bytes between ranks. A transport needs only `exchange`; it may override the rest to be faster."""

import itertools
import json
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from shardwise.dist.guard.base import Guard
from shardwise.dist.guard.handshake import Handshake
from shardwise.dist.layout.mesh import Group, ProcessMesh
from shardwise.dist.layout.tiling import Array, default_offsets
from shardwise.dist.reshard.precision import is_half

Messages = Sequence[tuple[int, Array]]  # (peer's rank, buffer)

REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "any": np.logical_or,
    "all": np.logical_and,
}


class Transport(ABC):
    """One rank's connection to a job. Buffers are contiguous and flat, except in messages."""

    reads_cuda = True  # whether it takes CUDA buffers as they are
    is_real = True  # unless the job is only being planned, when no tensor has values
    collapses_meshes = False  # whether `init_mesh` makes every axis 1, so that any script runs on one rank
    place_on_node = 0

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.agreed: set[Group] = set()  # the groups known to have the same plugins
        self.leaves: Counter[ProcessMesh] = Counter()  # how many tensors this rank has placed on each mesh
        self.guard = Guard()

    def turn(self, group: Group) -> AbstractContextManager[None]:
        """To be held from the handshake to the end of a collective. Only real ranks are shared by several threads."""
        return nullcontext()

    def meet(self, handshake: Handshake) -> int:
        """Return the value's lineage once the group's ranks are known to agree. Only real ranks need a guard."""
        return handshake.subject.lineage

    @abstractmethod
    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Send and receive at once. Messages between two ranks match in order; none is empty, strided or to oneself."""

    def all_to_all(self, sends: Messages, receives: Messages) -> None:
        """`exchange`, for messages that may be empty, strided or addressed to oneself."""
        exchange_any(self.rank, sends, receives, self.exchange)

    def all_gather(self, part: Array, whole: Array, counts: Sequence[int], group: Group) -> None:
        self.all_to_all([(peer, part) for peer in group], _by_peer(whole, counts, group))

    def reduce_scatter(self, whole: Array, part: Array, counts: Sequence[int], group: Group, how: str) -> None:
        terms = np.empty((len(group), part.size), part.dtype, like=part)
        self.all_to_all(_by_peer(whole, counts, group), list(zip(group, terms, strict=True)))
        total = terms[0].astype(np.float32) if is_half(terms) else terms[0]
        with np.errstate(all="ignore"):
            for term in terms[1:]:  # `reduce` would widen small integers to 64 bits
                REDUCERS[how](total, term, out=total)
            part[...] = total

    def all_reduce(self, term: Array, total: Array, group: Group, how: str) -> None:
        counts = np.diff(default_offsets(term.size, (len(group),))).tolist()
        part = np.empty(counts[group.index(self.rank)], term.dtype, like=term)
        self.reduce_scatter(term, part, counts, group, how)
        self.all_gather(part, total, counts, group)

    def gather_json(self, value: Any, group: Group) -> list[Any]:
        """What each rank of `group` passes."""
        text, lengths = np.frombuffer(json.dumps(value).encode(), np.uint8), np.empty(len(group), np.int64)
        self.all_gather(np.array([text.size]), lengths, [1] * len(group), group)
        texts = np.empty(lengths.sum(), np.uint8)
        self.all_gather(text, texts, lengths.tolist(), group)
        return [json.loads(part.tobytes()) for part in np.split(texts, lengths.cumsum()[:-1])]

    def barrier(self, group: Group) -> None:
        self.all_gather(np.zeros(1, np.uint8), np.empty(len(group), np.uint8), [1] * len(group), group)


class Alone(Transport):
    """The transport of a process that no launcher started. It needs no MPI library."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def exchange(self, sends: Messages, receives: Messages) -> None:
        if sends or receives:
            raise RuntimeError("this job has one rank, so there is nobody to exchange with; start it with mpiexec")


def exchange_any(
    rank: int, sends: Messages, receives: Messages, exchange: Callable[[Messages, Messages], None]
) -> None:
    own: deque[Array] = deque()
    packed, landing, strided = [], [], []
    for peer, part in sends:
        if peer == rank:
            own.append(part)
        elif part.size:
            packed.append((peer, part if part.flags.c_contiguous else part.copy()))
    for peer, target in receives:
        if peer == rank:
            target[...] = own.popleft()
        elif target.size:
            if not target.flags.c_contiguous:
                strided.append((target, np.empty_like(target, order="C")))
            landing.append((peer, target if target.flags.c_contiguous else strided[-1][1]))
    if own:
        raise ValueError("a rank sends itself more messages than it receives")
    exchange(packed, landing)
    for target, arrived in strided:
        target[...] = arrived


def _by_peer(whole: Array, counts: Sequence[int], group: Group) -> Messages:
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [(peer, whole[start:stop]) for peer, (start, stop) in zip(group, spans, strict=True)]
