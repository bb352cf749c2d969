"""Sharing a machine's cores among its ranks."""

import os
from typing import Any

from threadpoolctl import ThreadpoolController

from shardwise.dist.runtime import node

# What each library reads besides OMP_NUM_THREADS. FlexiBLAS stands in for any of the others.
_THREAD_VARIABLES = {
    "openblas": ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS"),
    "mkl": ("MKL_NUM_THREADS",),
    "blis": ("BLIS_NUM_THREADS",),
    "flexiblas": ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
}


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def yield_if_oversubscribed() -> None:
    """Otherwise MPICH's waiting ranks spin, and starve the ones that they wait for. It reads this as it starts.

    Yielding makes small collectives many times slower, and a rank that is bound to one core may have it to itself.
    """
    ranks = int(os.environ.get("MPI_LOCALNRANKS", 1))
    if ranks > len(usable_cores()) and ranks > len(node.cores_of_local_ranks() or range(os.cpu_count() or 1)):
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")


def share_cores(sharers: int) -> None:
    """Limit each library's threads to this rank's share, unless the user has chosen their number."""
    for library in [x for x in ThreadpoolController().lib_controllers if not obeyed_variable(x.info())]:
        library.set_num_threads(max(1, len(usable_cores()) // sharers))


def obeyed_variable(library: dict[str, Any]) -> str | None:
    """The variable from which a library, as threadpoolctl describes it, has taken its number of threads."""
    own = _THREAD_VARIABLES.get(library["internal_api"], ())
    if (library["internal_api"], library.get("threading_layer")) == ("openblas", "openmp"):
        own = ()
    for name in (*own, "OMP_NUM_THREADS"):
        given = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP takes a number for each level of nesting
        # A library may cap the number, but has more threads only if the variable was set after it had loaded.
        if given.isdecimal() and int(given) >= (library["num_threads"] or 1):
            return name
    return None
