"""What the job that is running has: its speeds, and its memory."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from shardwise._estimate.dry_run import FakeTransport
from shardwise._estimate.machine import Machine, recorded_speeds
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.dist.devices import CPU, cuda
from shardwise.dist.runtime.world import current_transport

# For cgroups v2 and v1: the mount, the files of the limit and the usage, and the usage's part that can be reclaimed.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def job_machine() -> Machine:
    """The same on all ranks, which must all call it: the speeds are those that rank 0 finds."""
    if isinstance(transport := current_transport.get(), FakeTransport):
        return transport.machine
    try:
        speeds: dict[str, float] | str = recorded_speeds() if transport.rank == 0 else {}
    except ValueError as error:
        speeds = str(error)
    # Where neighbours do not have consecutive numbers, any group is taken to span machines.
    is_block = transport.neighbours[-1] - transport.neighbours[0] < len(transport.neighbours)
    found, count = all_gather_json([speeds, len(transport.neighbours) if is_block else 1], "of speeds")[0]
    if isinstance(found, str):
        raise ValueError(found)
    return Machine(**found, ranks_per_machine=count)


def device_memory(device: str) -> tuple[str, float, float]:
    """A name for this rank's machine or GPU, the same for all ranks that share it; its free bytes; and its size."""
    place, free, total = ("", free_memory(), total_memory()) if device == CPU else cuda().memory()
    return socket.gethostname() + place, free, total


def total_memory(root: Path = Path("/")) -> float:
    """The machine's, or the limit of this process's container or Slurm job."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for limit, _ in _cgroups(root))])


def free_memory(root: Path = Path("/")) -> float:
    """What this process could still take of that."""
    try:
        available = 1024 * _figures(root / "proc/meminfo")["MemAvailable:"]
    except (OSError, KeyError):  # not Linux
        return total_memory(root)
    return max(min([available, *(limit - used for limit, used in _cgroups(root))]), 0)


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use of each one that this process is in."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _CGROUPS:
                mount, limit, usage, caches = _CGROUPS[controllers]
                own = Path(path.lstrip("/"))
                for group in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
                    with contextlib.suppress(OSError, KeyError, ValueError):  # a group may have no limit, or "max"
                        figures = _figures(group / "memory.stat")
                        used = int((group / usage).read_text()) - sum(figures[name] for name in caches)
                        yield int((group / limit).read_text()), used


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
