"""The ranks of this machine, as Linux's /proc shows them before MPI has started.

A launcher tells a rank neither where the others are bound, nor that one of them has exited without starting MPI.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

# The programs that start a machine's ranks, with their variables for the number of those and for each one's rank.
_HYDRA = "MPI_LOCALNRANKS", ("PMI_RANK", "PMI_ID")
_OPEN_MPI = "OMPI_COMM_WORLD_LOCAL_SIZE", ("OMPI_COMM_WORLD_RANK",)
_DAEMONS = {"hydra_pmi_proxy": _HYDRA} | dict.fromkeys(["prterun", "prted", "orted", "mpirun", "mpiexec"], _OPEN_MPI)


class Daemon(NamedTuple):
    """The launcher's process on this machine, whose children are the ranks."""

    process: int
    size_variable: str
    rank_variables: tuple[str, ...]


class LocalRanks(NamedTuple):
    started: int
    running: frozenset[int]


def daemon() -> Daemon | None:
    """The launcher's daemon that is nearest among this process's ancestors."""
    process = os.getppid()
    with contextlib.suppress(OSError):
        while (status := _status(process))["Name"] not in _DAEMONS:
            process = int(status["PPid"])  # ends at 0, which has no entry
        return Daemon(process, *_DAEMONS[status["Name"]])
    return None


def cores_of_local_ranks() -> set[int] | None:
    """The cores that any of them may run on, if that can be seen."""
    with contextlib.suppress(OSError):
        if parent := daemon():
            return _cores_below(parent.process)
    return None


def missing_ranks() -> LocalRanks | None:
    """How many ranks this machine should have and which ones it has, if some are known not to be running."""
    with contextlib.suppress(OSError, LookupError):
        if parent := daemon():
            started, children = int(os.environ[parent.size_variable]), _children(parent.process)
            if len(children) < started:
                return LocalRanks(started, frozenset(_rank(child, parent.rank_variables) for child in children))
    return None


def _cores_below(process: int) -> set[int]:
    """Only the innermost processes count, since a wrapper script may bind the Python that it starts."""
    children = _children(process)
    return set().union(*map(_cores_below, children)) if children else os.sched_getaffinity(process)


def _children(process: int) -> list[int]:
    lists = [(thread / "children").read_text() for thread in Path(f"/proc/{process}/task").iterdir()]
    return [child for child in map(int, " ".join(lists).split()) if not _status(child)["State"].startswith("Z")]


def _status(process: int) -> dict[str, str]:
    lines = Path(f"/proc/{process}/status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _rank(process: int, variables: tuple[str, ...]) -> int:
    entries = Path(f"/proc/{process}/environ").read_text(errors="replace").split("\0")
    ranks = [value for name, _, value in (entry.partition("=") for entry in entries) if name in variables]
    return int(ranks[0])
