"""An op's kernels, and the choice among them."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.core.dtypes import DType
from shardwise.core.schema import Schema


class Kernel(NamedTuple):
    function: Callable[..., Any]
    is_view: bool  # it returns views of its inputs instead of filling outputs
    strided: bool  # it takes inputs as they are, where others get them C-contiguous
    wants_boxes: bool

    @staticmethod
    def checked(schema: Schema, function: Callable[..., Any], *, is_view: bool, strided: bool) -> "Kernel":
        expected = schema.names + (() if is_view else schema.outputs)
        found = tuple(inspect.signature(function).parameters)
        if found not in (expected, (*expected, "boxes")):
            raise TypeError(f"op {schema.name}: a kernel takes {expected}, and then optionally `boxes`; got {found}")
        return Kernel(function, is_view, strided, wants_boxes=found != expected)


KernelTable = dict[tuple[str, DType], Kernel]


def select(kernels: KernelTable, device: str, dtype: DType) -> Kernel:
    if (device, dtype) not in kernels:
        existing = ", ".join(f"{device} {dtype}" for device, dtype in kernels) or "none"
        raise TypeError(f"there is no {device} kernel for {dtype}; convert with astype(). Its kernels: {existing}")
    return kernels[device, dtype]
