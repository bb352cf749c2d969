"""CUDA kernels: numba.cuda over CuPy's arrays, to which NumPy's functions dispatch.

No kernel waits for the device, and none adds floats atomically: replicas must agree to the last bit.
"""

from shardwise.kernels.runtime.lazy import submodules_of

__getattr__ = submodules_of(__name__)
