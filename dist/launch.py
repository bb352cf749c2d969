"""Joining the job that a launcher started, and taking a share of the cores."""

import faulthandler
import importlib
import multiprocessing
import os
import threading
from typing import Any

from threadpoolctl import threadpool_limits

from shardwise.dist.guard.exits import watch_the_end
from shardwise.dist.guard.settings import LEVEL, TIMEOUT_SECONDS
from shardwise.dist.transport import Alone, Transport

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "PMI_PORT", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_PROCESS_VARIABLE = "_SHARDWISE_RANK_PROCESS"
_REMEDY = "use the mpiexec of the library that mpi4py loads (with the `mpich` extra, the one beside this Python)"


def connect() -> Transport:
    """The transport of this process: MPI if a launcher started several ranks, and otherwise none."""
    if not _launched():
        return Alone()
    if int(os.environ.get("MPI_LOCALNRANKS", 1)) > len(usable_cores()):
        # Otherwise MPICH's waiting ranks spin, and starve the ones that they wait for.
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    transport = _start_mpi()
    os.environ[_PROCESS_VARIABLE] = str(os.getpid())
    _require_matching_launcher(transport.size)
    if transport.size > 1:
        watch_the_end(transport)
        _require_same_level(transport)
        sharers = transport.ranks_sharing(usable_cores())
        transport.watch.spins = sharers <= len(usable_cores())
        _share_cores(sharers)
    return transport


def _launched() -> bool:
    # The processes that a rank starts inherit its environment, but are no part of the job.
    is_worker = multiprocessing.current_process().name != "MainProcess"
    if is_worker or os.environ.get(_PROCESS_VARIABLE) == str(os.getppid()) or _ranks_started() == 1:
        return False
    return any(name in os.environ for name in _SIZE_VARIABLES + _RANK_VARIABLES)


def _ranks_started() -> int | None:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)


def _start_mpi() -> Any:
    """MPICH aborts as it starts under Open MPI's launcher, so the library is first loaded and asked for its name."""
    try:
        options = importlib.import_module("mpi4py").rc
        options.initialize, options.finalize = False, options.finalize is not False
        library = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "this process was started by an MPI launcher, but no MPI library could be loaded; load your site's MPI, "
            "or install Shardwise with its `mpich` extra"
        ) from error
    if not library.Is_initialized():
        vendor = library.get_vendor()[0]
        if "OMPI_COMM_WORLD_SIZE" in os.environ and vendor in ("MPICH", "Intel MPI", "MVAPICH"):
            raise RuntimeError(f"Open MPI's launcher started this process, but the MPI library is {vendor}; {_REMEDY}")
        _wait_for_all_ranks_to_import_shardwise(library)
    return importlib.import_module("shardwise.dist.mpi").MpiTransport()


def _wait_for_all_ranks_to_import_shardwise(library: Any) -> None:
    """Starting MPI holds the GIL, so only faulthandler can end the wait; its traceback then shows this name."""
    if TIMEOUT_SECONDS < threading.TIMEOUT_MAX:
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, file=2, exit=True)
    library.Init_thread()
    faulthandler.cancel_dump_traceback_later()


def _require_matching_launcher(size: int) -> None:
    started = _ranks_started()
    if started not in (None, size):
        raise RuntimeError(f"the launcher started {started} ranks but the MPI library sees {size}; {_REMEDY}")


def _require_same_level(transport: Transport) -> None:
    if len(levels := {*transport.gather_json(LEVEL, tuple(range(transport.size)))}) > 1:
        raise RuntimeError(f"the ranks' SHARDWISE_CHECK differs ({', '.join(sorted(levels))}); set the same on all")


def _share_cores(sharers: int) -> None:
    if not any(name in os.environ for name in THREAD_VARIABLES):
        threadpool_limits(max(1, len(usable_cores()) // sharers))


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
