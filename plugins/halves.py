"""Declaring a kernel whose CPU loops convert 16-bit floats by themselves."""

from collections.abc import Callable
from typing import Any

from shardwise.core import Op
from shardwise.kernels.runtime.jit import Function


def widens_on_cpu(declared: Op, **options: Any) -> Callable[[Function], Function]:
    """As `declared.kernel("cpu cuda")`, but only on a GPU does the engine make float32 copies for it."""

    def add(function: Function) -> Function:
        declared.kernel("cpu", widens=True, **options)(function)
        return declared.kernel("cuda", **options)(function)

    return add
