"""What the environment says of how this process was started.

Launchers nest, as mpiexec does in a step of Slurm, and their variables reach every descendant. So no one variable is
taken at its word that a process is alone.
"""

import json
import multiprocessing
import os

from shardwise.dist.runtime import node

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")
_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
_JOBS = ("PMI_PORT", "PMIX_NAMESPACE", "PALS_APID", "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID")
_CLAIM = "_SHARDWISE_RANK"

# Launchers that MPI knows nothing of, by their variable for the number of processes, and those that mark one of them.
_OTHER_LAUNCHERS = {
    "WORLD_SIZE": ("torchrun or a launcher like it", ("RANK", "LOCAL_RANK", "TORCHELASTIC_RUN_ID")),
    "PADDLE_TRAINERS_NUM": ("paddle.distributed.launch", ("PADDLE_TRAINER_ID",)),
    "HOROVOD_SIZE": ("horovodrun", ("HOROVOD_RANK",)),
}
_REMEDY = "use the mpiexec of the library that mpi4py loads (with the `mpich` extra, the one beside this Python)"


def is_rank() -> bool:
    """Whether this process is to join an MPI job. Raises if it is one of several that have no way to join one."""
    if multiprocessing.current_process().name != "MainProcess" or _descends_from_a_rank():
        return False
    has_peers = ranks_started() > 1 or _size_is_unknown()
    # A script under mpiexec may export WORLD_SIZE for another library, but only torchrun sets its own variable.
    if not has_peers or "TORCHELASTIC_RUN_ID" in os.environ:
        _refuse_other_launchers()
    return has_peers


def claim_rank() -> None:
    """Tell this process's descendants that the place in the job which their variables describe is taken."""
    os.environ[_CLAIM] = json.dumps([_identity(), _daemon()])


def ranks_started() -> int:
    """A lower bound. Slurm's step counts only if no mpiexec, which may run within one, gives a size."""
    sizes = [_number(name) for name in _SIZES if name in os.environ] or [_number("SLURM_STEP_NUM_TASKS")]
    return max(*sizes, *(_number(name) + 1 for name in _RANKS))


def own_rank() -> int | None:
    """This process's rank, as far as it can be known before MPI has started."""
    return next((_number(name) for name in (*_RANKS, "SLURM_PROCID") if name in os.environ), None)


def require_launcher_of(vendor: str) -> None:
    """To be called before MPI starts, since MPICH would abort."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and vendor in ("MPICH", "Intel MPI", "MVAPICH"):
        raise RuntimeError(f"Open MPI's launcher started this process, but the MPI library is {vendor}; {_REMEDY}")


def require_one_job(size: int) -> None:
    """A library that does not understand the launcher makes each process a job of its own."""
    if size > 1:
        return
    if (started := ranks_started()) > 1:
        slurm = ", or give srun that library's --mpi" if "SLURM_STEP_NUM_TASKS" in os.environ else ""
        raise RuntimeError(f"the launcher started {started} ranks but the MPI library sees 1; {_REMEDY}{slurm}")
    _refuse_other_launchers()


def _size_is_unknown() -> bool:
    """Whether a launcher is at work that gives no size, so that any size in the environment is an outer one's."""
    if any(name in os.environ for name in ("PMI_PORT", "PALS_RANKID", "ALPS_APP_PE")):
        return True
    if "PMIX_RANK" in os.environ and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return not os.environ.get("PMIX_NAMESPACE", "").startswith("slurm")
    return "PMI_RANK" in os.environ and "PMI_SIZE" not in os.environ


def _refuse_other_launchers() -> None:
    for size, (launcher, marks) in _OTHER_LAUNCHERS.items():
        if (count := _number(size)) > 1 and any(name in os.environ for name in marks):
            raise RuntimeError(
                f"{launcher} started this process as one of {count}, but Shardwise's ranks connect through MPI, so "
                f"each would run as a separate job; start it with `mpiexec -n {count} python ...` instead, "
                f"or unset {size} if it is meant to run alone"
            )


def _descends_from_a_rank() -> bool:
    """A job that a rank launches inherits the claim too, but has other variables, or at least another daemon."""
    identity, daemon = json.loads(os.environ.get(_CLAIM, "[null, null]"))
    return identity == _identity() and _daemon() in (daemon, None)


def _daemon() -> int | None:
    return daemon.process if (daemon := node.daemon()) else None


def _identity() -> list[str | None]:
    """The variables that say which rank of which job this process is."""
    return [os.environ.get(name) for name in _RANKS + _JOBS]


def _number(name: str) -> int:
    given = os.environ.get(name, "")
    return int(given) if given.isdecimal() else 0
