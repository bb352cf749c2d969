"""Joining the job that a launcher started, and ending all of it when one rank fails."""

import importlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType

from threadpoolctl import threadpool_limits

from shardwise.dist.transport import Alone, Transport

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "PMI_PORT", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")


def connect() -> Transport:
    """The transport of this process: MPI if a launcher started several ranks, and otherwise none."""
    if not _launched():
        return Alone()
    if int(os.environ.get("MPI_LOCALNRANKS", 1)) > len(_usable_cores()):
        # Otherwise MPICH's waiting ranks spin, and starve the ones that they wait for.
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    try:
        transport = importlib.import_module("shardwise.dist.mpi").MpiTransport()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "this process was started by an MPI launcher, but no MPI library could be loaded; load your site's MPI, "
            "or install Shardwise with its `mpich` extra"
        ) from error
    _require_matching_launcher(transport.size)
    if transport.size > 1:
        _end_job_on_exception(transport.rank, transport.abort)
        _share_cores(transport.ranks_sharing(_usable_cores()))
    return transport


def _launched() -> bool:
    # A rank's worker processes inherit its environment, but are no part of the job.
    is_worker = multiprocessing.current_process().name != "MainProcess"
    if is_worker or _ranks_started() == 1:
        return False
    return any(name in os.environ for name in _SIZE_VARIABLES + _RANK_VARIABLES)


def _ranks_started() -> int | None:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)


def _require_matching_launcher(size: int) -> None:
    started = _ranks_started()
    if started not in (None, size):
        raise RuntimeError(
            f"the launcher started {started} ranks but the MPI library sees {size}; use the mpiexec that belongs to "
            f"the library which mpi4py loads (with the `mpich` extra, the one beside this Python)"
        )


def _end_job_on_exception(rank: int, abort: Callable[[int], None]) -> None:
    report = sys.excepthook

    def report_and_abort(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            print(f"shardwise: rank {rank} failed, which ends the job", file=sys.stderr)
            report(kind, error, traceback)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.2)  # the launcher drops output that it has not forwarded by the time of the abort
        finally:
            abort(1)

    sys.excepthook = report_and_abort


def _share_cores(sharers: int) -> None:
    if not any(name in os.environ for name in _THREAD_VARIABLES):
        threadpool_limits(max(1, len(_usable_cores()) // sharers))


def _usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
