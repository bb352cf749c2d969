"""The C library's functions, for kernels to call.

Compiled, each is the one in `math`. numba's CUDA simulator runs kernels as Python, where that would raise instead of
giving NaN or infinity, and would widen float32; there each is NumPy's.
"""

import math
from typing import Any

import numpy as np

from shardwise.kernels.runtime.jit import Function, overloaded


def _function(name: str) -> Function:
    def interpreted(x: Any) -> Any:
        return getattr(np, name)(x)

    compiled = getattr(math, name)
    interpreted.__name__ = interpreted.__qualname__ = name
    return overloaded(interpreted, lambda x: lambda x: compiled(x))


sqrt, exp, expm1, log, log1p = map(_function, ("sqrt", "exp", "expm1", "log", "log1p"))
floor, ceil, trunc = map(_function, ("floor", "ceil", "trunc"))


def fmod(x: Any, y: Any) -> Any:
    """Only CUDA kernels may call it: numba lacks it on the CPU."""
    return np.fmod(x, y)


overloaded(fmod, lambda x, y: lambda x, y: math.fmod(x, y))
