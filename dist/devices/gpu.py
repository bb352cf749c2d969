"""CUDA buffers through CuPy: all that runs only on a real GPU, and never in the simulator.

CuPy and numba.cuda both use the default stream, so their work is in order with no waiting between them.
"""

from typing import Any

import cupy
import cupyx
import numpy as np

from shardwise.dist.devices.compiler import prepare_compiler
from shardwise.dist.layout.tiling import Array, Shape

prepare_compiler()

ndarray, empty, from_dlpack = cupy.ndarray, cupy.empty, cupy.from_dlpack  # `empty` takes from CuPy's pool


def select(local_rank: int) -> None:
    """numba.cuda follows the context that this makes current."""
    try:
        cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"device 'cuda' needs an NVIDIA GPU and its driver, but CUDA says {error}; check `nvidia-smi`, or use 'cpu'"
        ) from error


def upload(array: Array) -> Any:
    """By way of pinned memory, without waiting. With no dimension, CuPy would lose the sign of -0.0."""
    return cupy.array(np.atleast_1d(array), order="C").reshape(array.shape)


def pinned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return cupyx.empty_pinned(shape, dtype)


def synchronize() -> None:
    cupy.cuda.get_current_stream().synchronize()


def memory() -> tuple[str, int, int]:
    """A name for this rank's GPU, the same for all ranks that share it; its free bytes; and all its bytes."""
    device = cupy.cuda.Device()
    return device.pci_bus_id, *device.mem_info


def owns(array: Any) -> bool:
    """Whether the memory is from the pool, and not another library's."""
    return isinstance(array.data.mem, cupy.cuda.memory.PooledMemory)
