"""What a plugin builds its kernels with. The built-in kernels, in the folders below, are built with the same.

A kernel works on one rank's arrays and never communicates. The folders of this package are private:

| folder | holds |
|---|---|
| `cpu`, `cuda` | the loops for each device, under the same names |
| `ops` | kernels for both devices: the views and checks that the two loops share |
| `math` | formulas on single numbers, which the loops of both devices call |
| `runtime` | compilation and its disk cache, threads, and the choice of device |
"""

from typing import TYPE_CHECKING, Any

from shardwise.kernels import cuda
from shardwise.kernels.ops.elementwise import elementwise
from shardwise.kernels.runtime.devices import is_meta
from shardwise.kernels.runtime.jit import Array, compiled, inlined, summing
from shardwise.kernels.runtime.shapes import rows
from shardwise.kernels.runtime.threads import threaded

if TYPE_CHECKING:
    from shardwise.kernels.cuda.blocks import block_sum
    from shardwise.kernels.cuda.jit import CudaKernel

__all__ = [
    "Array",
    "CudaKernel",
    "block_sum",
    "compiled",
    "elementwise",
    "inlined",
    "is_meta",
    "rows",
    "summing",
    "threaded",
]


def __getattr__(name: str) -> Any:
    """These two import numba.cuda, which a job on the CPU does without."""
    if name == "CudaKernel":
        return cuda.jit.CudaKernel
    if name == "block_sum":
        return cuda.blocks.block_sum
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
