"""What it takes to trust numba's CUDA simulator, which runs a kernel as Python."""

import types
import warnings
from typing import Any

import numpy as np
from numba.cuda.simulator import kernel as simulator

from shardwise.kernels.runtime.jit import Function


def as_on_a_gpu(arguments: tuple[Any, ...]) -> warnings.catch_warnings:
    """Refuse what a real launch could not take. Within the result, overflow is as silent as it is on a GPU."""
    if any(isinstance(x, np.ndarray) or min(getattr(x, "strides", ()), default=0) < 0 for x in arguments):
        raise TypeError("a CUDA kernel was given an array that is on the host, or has a negative stride")
    return warnings.catch_warnings(action="ignore", category=RuntimeWarning)


def device_function(function: Function) -> Function:
    """The simulator's own swap their module's `cuda` at each call and back, which races between threads."""
    return types.FunctionType(
        function.__code__, function.__globals__ | {"cuda": _Running()}, closure=function.__closure__
    )


class _Running:
    """The `cuda` of the kernel that is running."""

    def __getattr__(self, name: str) -> Any:
        return getattr(simulator._get_kernel_context(), name)
