"""CPU kernels: loops that LLVM vectorises, and matrix products. Outputs arrive allocated and contiguous."""

from shardwise.kernels.runtime.lazy import submodules_of

__getattr__ = submodules_of(__name__)
