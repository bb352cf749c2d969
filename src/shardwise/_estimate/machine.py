"""The speeds from which all estimates of time are made. `shardwise doctor --measure` records them."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardwise._training.checkpoint.files import replace_atomically
from shardwise.dist.layout.mesh import Group

SPEEDS = {  # with their units
    "tflops": "TFLOP/s",
    "memory_speed": "GB/s",  # of products, optimizers and copies
    "elementwise_speed": "GB/s",  # of all other kernels, which include an exp or a tanh
    "op_overhead": "us",
    "local_latency": "us",  # between two ranks of one machine
    "local_bandwidth": "GB/s",
    "latency": "us",  # between machines
    "bandwidth": "GB/s",
}
COPY_PASSES = 3  # over memory: the source is read, and the target is fetched before it is written
_VARIABLE = "SHARDWISE_MACHINE"


class Work(NamedTuple):
    """What some kernels do."""

    calls: float = 0
    streamed_bytes: float = 0  # read and written
    elementwise_bytes: float = 0
    flops: float = 0


class Link(NamedTuple):
    """The way between the ranks of one group."""

    ranks: int
    latency: float  # seconds for a whole collective
    bandwidth: float  # bytes a second
    is_network: bool

    def sent(self, kind: str, nbytes: float) -> int:
        """What leaves a rank whose input has `nbytes`, as with a ring."""
        factor = {"all_gather": self.ranks, "all_reduce": 2}.get(kind, 1)
        return int(nbytes * factor * (self.ranks - 1) // self.ranks)

    def seconds(self, kind: str, nbytes: float, calls: float = 1) -> float:
        return calls * self.latency + self.sent(kind, nbytes) / self.bandwidth


@dataclass(frozen=True)
class Machine:
    """Of one rank, in the units of `SPEEDS`. The defaults describe one core of a server."""

    tflops: float = 0.1
    memory_speed: float = 10
    elementwise_speed: float = 6
    op_overhead: float = 30
    local_latency: float = 20
    local_bandwidth: float = 3
    latency: float = 20
    bandwidth: float = 3
    ranks_per_machine: int = 1  # which have consecutive numbers
    axis_bandwidths: Mapping[str, float] = field(default_factory=dict)  # by mesh axis, in place of the others

    def seconds(self, work: Work) -> float:
        passes = work.streamed_bytes / self.memory_speed + work.elementwise_bytes / self.elementwise_speed
        return work.calls * self.op_overhead / 1e6 + passes / 1e9 + work.flops / self.tflops / 1e12

    def link(self, group: Group, axes: Sequence[str]) -> Link:
        is_network = min(group) // self.ranks_per_machine != max(group) // self.ranks_per_machine
        latency, bandwidth = (
            (self.latency, self.bandwidth) if is_network else (self.local_latency, self.local_bandwidth)
        )
        slowest = min([self.axis_bandwidths.get(axis, bandwidth) for axis in axes], default=bandwidth)
        return Link(len(group), (len(group) - 1).bit_length() * latency / 1e6, slowest * 1e9, is_network)


def speeds_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(_VARIABLE) or Path(cache, "shardwise", "machine.json"))


def recorded_speeds() -> dict[str, float]:
    """Some of `SPEEDS`, or none if nothing has been measured."""
    path = speeds_path()
    try:
        speeds = json.loads(path.read_bytes())
        if not isinstance(speeds, dict) or not speeds.keys() <= {*SPEEDS}:
            raise ValueError(f"it must be a JSON object with some of the keys {', '.join(SPEEDS)}")
        for name, speed in speeds.items():
            if type(speed) not in (int, float) or not 1e-9 < speed < math.inf:
                raise ValueError(f"{name} must be a positive number, got {speed!r}")
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not os.environ.get(_VARIABLE):
            return {}
        raise ValueError(
            f"cannot read this machine's speeds from {str(path)!r}: {error}. `shardwise doctor --measure` writes them"
        ) from None
    return speeds


def record_speeds(speeds: dict[str, float]) -> None:
    """It keeps the others, since a job measures only one kind of link."""
    try:
        earlier = recorded_speeds()
    except ValueError:
        earlier = {}
    speeds_path().parent.mkdir(parents=True, exist_ok=True)
    replace_atomically(speeds_path(), [json.dumps(earlier | speeds, indent=2).encode() + b"\n"])
