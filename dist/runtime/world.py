"""The job that this process belongs to, and this process's rank in it."""

import math
from contextvars import ContextVar

import numpy as np

from shardwise.dist.comm.transport import Transport
from shardwise.dist.layout.mesh import Group, ProcessMesh
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.launch import connect
from shardwise.dist.runtime.process import this_process

current_transport: ContextVar[Transport] = ContextVar("transport", default=connect())  # noqa: B039  (shared on purpose)


def use_transport(transport: Transport) -> setting:
    """Act as a rank of another job, in this thread only. This is how ranks are simulated."""
    return setting(current_transport, transport)


def get_rank() -> int:
    """The number of this process among the ranks of the job, from 0. It is 0 without a launcher."""
    return current_transport.get().rank


this_process.rank = get_rank


def get_world_size() -> int:
    """The number of ranks in the job. It is 1 without a launcher."""
    return current_transport.get().size


def ranks_of(*meshes: ProcessMesh | None) -> Group:
    """The ranks of any of the meshes, ascending. What has no mesh is on all ranks."""
    everyone = range(get_world_size())
    return tuple(sorted({rank for mesh in meshes for rank in (everyone if mesh is None else mesh.process_ids)}))


def init_mesh(**sizes: int) -> ProcessMesh:
    """Arrange all ranks of the job in a mesh with these named axes, as in `init_mesh(dp=-1, tp=2)`.

    One size may be -1, and takes the ranks that are left. Neighbouring ranks lie along the last axis.
    """
    world, shape = get_world_size(), list(sizes.values())
    call = f"init_mesh({', '.join(f'{name}={size!r}' for name, size in sizes.items())})"
    valid = all(isinstance(size, int | np.integer) and (size > 0 or size == -1) for size in shape)
    if not shape or not valid or shape.count(-1) > 1:
        raise ValueError(f"{call}: name each axis with a positive size, or -1 for one of them, as in init_mesh(dp=-1)")
    if (choose := current_transport.get().choose_mesh) is not None:
        shape = list((sizes := choose(sizes)).values())
    fixed = abs(math.prod(shape))
    if world % fixed or (-1 not in shape and fixed != world):
        raise ValueError(f"{call}: these sizes do not fit the job's {world} rank(s); change them, or mpiexec's -n")
    return ProcessMesh(np.arange(world).reshape(shape), list(sizes))


def require_usable(mesh: object) -> ProcessMesh:
    """Return `mesh`, or raise unless it is a `ProcessMesh` whose ranks this job has."""
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"mesh must be a ProcessMesh, got {mesh!r}; make one with init_mesh")
    needed = mesh._highest_rank + 1
    if needed > current_transport.get().size:
        raise ValueError(f"{mesh} needs {needed} ranks but the job has {get_world_size()}; use mpiexec -n {needed}")
    return mesh
