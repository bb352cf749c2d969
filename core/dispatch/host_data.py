"""Arrays and lists that are given to an op in place of tensors."""

from typing import Any

import numpy as np

from shardwise.core.tensor._tensor import Tensor, as_tensor
from shardwise.core.tensor.dtypes import FLOATS
from shardwise.dist.devices import CPU


def as_operand(data: Any, arguments: list[Any]) -> Tensor:
    """`data` as a tensor, on the device of the other arguments. Beside a float64, Python floats keep their digits."""
    device = _device_among(arguments)
    if not hasattr(data, "dtype") and any(getattr(other, "dtype", None) is FLOATS[1] for other in arguments):
        wide = as_tensor(data, FLOATS[1], device)
        if np.asarray(data).dtype.kind == "f":
            return wide
    return as_tensor(data, None, device)


def _device_among(arguments: list[Any]) -> str:
    for value in arguments:
        # A list of numbers may be long, and has no tensors further on.
        is_several = type(value) in (list, tuple) and len(value) and type(value[0]) not in (bool, int, float)
        for item in value if is_several else (value,):
            if isinstance(item, Tensor) and item.device != CPU:
                return item.device
    return CPU
