"""The machine's side of the workloads: mpi4py's collectives on ready buffers, and BLAS. Run it under mpiexec."""

import measure
import numpy as np
from measure import Figures, median_seconds
from mpi4py import MPI
from threadpoolctl import threadpool_limits

world, rng = MPI.COMM_WORLD, np.random.default_rng(0)


def reshard() -> Figures:
    return {name: time for side in measure.RESHARD_CALLS for name, time in collectives(side).items()}


def collectives(side: int) -> Figures:
    whole, whole_out = rng.standard_normal((2, side * side), np.float32)
    part, part_out = rng.standard_normal((2, side * side // world.size), np.float32)
    moves = {
        "s_to_r": lambda: world.Allgather(part, whole_out),
        "p_to_r": lambda: world.Allreduce(whole, whole_out),
        "p_to_s": lambda: world.Reduce_scatter_block(whole, part_out),
    }
    calls = measure.RESHARD_CALLS[side]
    return {f"{name}_{side}_us": 1e6 * median_seconds(work, calls, world.Barrier) for name, work in moves.items()}


def moe(size: str) -> Figures:
    return {"step_ms": 1e3 * measure.matmul_flops(**measure.MOE_SIZES[size]) / matmul_rate()}


def lora() -> Figures:
    return {"token_ms": 1e3 * measure.LORA_FLOPS_PER_TOKEN / matmul_rate()}


def matmul_rate() -> float:
    """Of large products on all ranks at once. The ceiling is a step that is nothing but its products, at this rate."""
    a, b, c = rng.standard_normal((3, 512, 512), np.float32)
    return world.allreduce(2 * 512**3 / median_seconds(lambda: np.matmul(a, b, c), 20, world.Barrier))


if __name__ == "__main__":
    threadpool_limits(1)
    figures = measure.chosen(reshard, moe, lora)()
    if world.rank == 0:
        measure.emit(figures)
