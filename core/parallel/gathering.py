"""Gathering the parameters that ZeRO has split, in buckets: after a step, or under stage 3, ahead of their use."""

from collections import deque
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

from shardwise.core.parallel import buckets
from shardwise.core.tensor._tensor import Tensor, piece_of
from shardwise.dist.runtime.world import current_transport

_Context = tuple[Tensor | None, Tensor | None]  # the last two parameters that were read


def gather_parameters(shards: dict[Tensor, Tensor]) -> None:
    """Give each parameter the value of which its ranks have just updated a shard each."""
    alike: dict[Hashable, deque[Any]] = {}
    for parameter in shards:
        is_alone = _bytes(parameter) >= buckets.ALONE_BYTES
        alike.setdefault(id(parameter) if is_alone else _kind(parameter), deque()).append(parameter)
    for waiting in alike.values():
        while waiting:
            bucket: list[Any] = []
            filled = 0
            while waiting and not (bucket and buckets.is_full(filled, _bytes(waiting[0]), buckets.BUCKET_BYTES)):
                filled += _bytes(waiting[0])
                bucket.append(waiting.popleft())
            results = buckets.gather([piece_of(shards.pop(p)) for p in bucket], [p._zero for p in bucket])
            for parameter, piece in zip(bucket, results(), strict=True):
                parameter._hold(piece)


class Prefetcher:
    """Gathers each parameter that is read, together with those that followed it the last time.

    Two reads predict the next, which tells forward from backward. A wrong guess costs only traffic. Every read is a
    collective, so the ranks along the ZeRO axis see the same reads, and make the same guesses.
    """

    def __init__(self, bucket_bytes: int) -> None:
        self.bucket_bytes = bucket_bytes
        self._streams: dict[Hashable, _Stream] = {}

    def gathered(self, parameter: Tensor) -> Tensor:
        """As `parameter._resharded` to its declared tiling."""
        if (stream := self._streams.get(kind := _kind(parameter))) is None:
            stream = self._streams[kind] = _Stream(self.bucket_bytes)
        return stream.read(parameter)

    def restart(self) -> None:
        """At an optimizer's step, across which nothing can be fetched."""
        for stream in self._streams.values():
            stream.restart()


class _Fetched(NamedTuple):
    parameter: Tensor
    stamp: tuple[Any, ...]  # the parameter's, when it was sent
    context: _Context  # once it has been read
    results: buckets.Results  # of its bucket
    place: int  # in those


class _Stream:
    """The reads of the parameters that can share a bucket."""

    def __init__(self, bucket_bytes: int) -> None:
        self._bucket_bytes = bucket_bytes
        self._following: dict[_Context, Tensor] = {}
        self.restart()

    def restart(self) -> None:
        self._context: _Context = None, None
        self._ahead: deque[_Fetched] = deque()

    def read(self, parameter: Tensor) -> Tensor:
        zero: Any = parameter._zero
        if parameter is self._context[1]:  # repeats would make two reads too few to predict by
            return parameter._resharded(zero.declared)
        earlier, ahead = self._context, self._ahead
        self._following[earlier], self._context = parameter, (earlier[1], parameter)
        while ahead and (ahead[0].parameter is not parameter or ahead[0].stamp != _stamp(parameter)):
            ahead.popleft()
        if not ahead:
            self._fetch(earlier)
        if current_transport.get().overlaps and ahead[0].results is ahead[-1].results:
            self._fetch(ahead[-1].context)
        fetched = ahead.popleft()
        return parameter._same_value(fetched.results()[fetched.place])

    def _fetch(self, context: _Context) -> None:
        """Begin to gather a bucket of the parameters that are expected after `context`."""
        bucket: dict[_Context, Any] = {}
        filled = 0
        while (parameter := self._following.get(context)) is not None:
            context = context[1], parameter
            is_full = bucket and buckets.is_full(filled, _bytes(parameter), self._bucket_bytes)
            if is_full or context in bucket or not self._takes(parameter):
                break
            bucket[context], filled = parameter, filled + _bytes(parameter)
        if parameters := list(bucket.values()):
            overlaps = current_transport.get().overlaps
            results = cache(buckets.gather([*map(piece_of, parameters)], [p._zero for p in parameters], overlaps))
            for place, (context, parameter) in enumerate(bucket.items()):
                self._ahead.append(_Fetched(parameter, _stamp(parameter), context, results, place))

    def _takes(self, parameter: Tensor) -> bool:
        """It may have been placed or converted since it was last read."""
        return parameter._read_hook is not None and _kind(parameter) == _kind(self._context[1])


def _kind(parameter: Any) -> Hashable:
    spec = parameter._spec
    return spec.layout.mesh, parameter._zero.axis, spec.dtype, spec.device


def _stamp(parameter: Any) -> tuple[Any, ...]:
    return parameter._version, parameter._zero.declared


def _bytes(parameter: Any) -> int:
    return buckets.share_of(parameter._zero.declared, parameter.dtype)
