"""Sums of 16-bit floats are made in float32. So the terms of a partial sum are float32, and only the total is rounded.

Rounding each term would lose digits that cancel in the total, and in float16 a term may overflow where that does not.
"""

from typing import Any

import numpy as np

from shardwise.dist.layout.tiling import Array, Layout, ways

FLOAT32 = np.dtype(np.float32)


def is_half(value: Array | np.dtype[Any]) -> bool:
    """Whether it is a 16-bit float dtype, or an array of one."""
    return value.itemsize == 2 and (value if isinstance(value, np.dtype) else value.dtype).kind not in "iu"


def stored_dtype(dtype: np.dtype[Any], layout: Layout) -> np.dtype[Any]:
    """The dtype of the arrays that hold a tensor of this dtype and layout."""
    return FLOAT32 if layout.partial and is_half(dtype) and ways(layout, layout.partial) > 1 else dtype


def cast(array: Any, dtype: np.dtype[Any]) -> Any:
    """`array` as `dtype`, without a copy if it is that already, or None."""
    if array is None or array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):  # a warning would come from only the ranks that hold the value
        return array.astype(dtype)
