"""Joining the job that a launcher started."""

import ctypes
import importlib
from typing import Any

from shardwise.dist.comm.transport import SingleProcessTransport, Transport
from shardwise.dist.guard.exits import install_exit_hooks
from shardwise.dist.guard.settings import LEVEL
from shardwise.dist.guard.start import watch_startup
from shardwise.dist.runtime import cores, launchers
from shardwise.dist.runtime.process import this_process


def connect() -> Transport:
    """The transport of this process: MPI if a launcher started several ranks, and otherwise one without MPI."""
    if not launchers.is_rank():
        return SingleProcessTransport()
    cores.yield_if_oversubscribed()
    options, library = _load_mpi()
    with watch_startup():
        if not library.Is_initialized():
            launchers.require_launcher_of(library.get_vendor()[0])
            _start_mpi(options, library)
        transport = importlib.import_module("shardwise.dist.comm.mpi").MpiTransport()
    launchers.claim_rank()
    launchers.require_one_job(transport.size)
    if transport.size > 1:
        install_exit_hooks(transport.guard)
        _require_same_level(transport)
        this_process.local_rank, sharers = transport.survey_node(cores.usable_cores())
        transport.guard.channel.spins = sharers <= len(cores.usable_cores())  # or a busy wait starves other ranks
        cores.share_cores(sharers)
    return transport


def _load_mpi() -> tuple[Any, Any]:
    """mpi4py's options, into which it has read its environment variables, and its MPI module, not yet started."""
    try:
        options = importlib.import_module("mpi4py").rc
        options.initialize, options.finalize = False, options.finalize is not False
        return options, importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "this process was started by an MPI launcher, but no MPI library could be loaded; load your site's MPI, "
            "or install Shardwise with its `mpich` extra"
        ) from error


def _start_mpi(options: Any, library: Any) -> None:
    """As mpi4py would, but through ctypes, which releases the GIL, so that a thread can watch the wait."""
    level = str(options.thread_level if options.threads else "single").upper()
    required = getattr(library, f"THREAD_{level}", library.THREAD_MULTIPLE)
    # In the linker's own order, so that a preloaded profiler sees the call.
    start = getattr(ctypes.CDLL(None), "MPI_Init_thread", None) or ctypes.CDLL(library.__file__).MPI_Init_thread
    if code := start(None, None, required, ctypes.byref(ctypes.c_int())):
        raise RuntimeError(f"MPI could not start (error code {code}); `shardwise doctor` checks the installation")
    if options.errors == "exception":
        library.COMM_SELF.Set_errhandler(library.ERRORS_RETURN)
        library.COMM_WORLD.Set_errhandler(library.ERRORS_RETURN)


def _require_same_level(transport: Transport) -> None:
    if len(levels := {*transport.gather_json(LEVEL, tuple(range(transport.size)))}) > 1:
        raise RuntimeError(f"the ranks' SHARDWISE_CHECK differs ({', '.join(sorted(levels))}); set the same on all")
