"""Where an array's values are: on the CPU, on a GPU, or in a dry run nowhere."""

from typing import Any

import numpy as np

from shardwise.kernels import cpu, cuda


def backend(array: Any) -> Any:
    """The package of loops for the device that holds `array`."""
    return cpu if isinstance(array, np.ndarray) else cuda


def is_meta(*arrays: Any) -> bool:
    """Whether any of them has a shape but no values, as under `shardwise plan`.

    A dry run skips the kernels of ops. It does run the body of a collective op, which should not loop over such arrays.
    """
    return any(getattr(array, "is_meta", False) for array in arrays)


def count_flops(array: Any, flops: int) -> None:
    """Tell the dry run that made `array` of the arithmetic that a collective op has skipped."""
    array.count_flops(flops)
