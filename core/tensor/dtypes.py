"""The dtypes that tensors may have, and how host data gets one."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from shardwise.core.tensor._dlpack import imported
from shardwise.dist.layout.tiling import MAX_DIMS, Array

DType = np.dtype[Any]

FLOATS: tuple[DType, ...] = (np.dtype(np.float32), np.dtype(np.float64))
"""float32 and float64: the floats that kernels compute in."""
INTEGERS: tuple[DType, ...] = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
"""The signed and unsigned integers of 8 to 64 bits."""
ALL_DTYPES: tuple[DType, ...] = (np.dtype(bool), *INTEGERS, *FLOATS)
"""All the dtypes that kernels compute in: bool, `INTEGERS` and `FLOATS`."""
HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
"""float16 and bfloat16, which are for storage only."""
FLOAT16, BFLOAT16 = HALVES
_SUPPORTED = {dtype: dtype for dtype in (*ALL_DTYPES, *HALVES)}

default_dtype = [FLOATS[0]]  # in a cell, which the dispatcher reads without a call


def get_default_dtype() -> DType:
    """The dtype of Python floats, creators and new parameters: float32 unless it was changed."""
    return default_dtype[0]


def set_default_dtype(dtype: DTypeLike) -> None:
    """Make float32 or float64 the dtype of Python floats, creators and new parameters."""
    if dtype is None or np.dtype(dtype) not in FLOATS:
        raise TypeError(f"set_default_dtype: dtype must be float32 or float64, got {dtype!r}")
    default_dtype[0] = as_dtype(dtype)


def as_dtype(dtype: DTypeLike | None) -> DType:
    """The supported dtype that `dtype` spells; None gives the default."""
    if dtype is None:
        return default_dtype[0]
    native = np.dtype(dtype)
    if not native.isnative:
        native = native.newbyteorder("=")
    if native not in _SUPPORTED:
        raise TypeError(f"dtype {native} is not supported; convert to bool, integers, or floats of 16 to 64 bits")
    return _SUPPORTED[native]


def is_float(dtype: DType) -> bool:
    """Unlike a test of `kind`, this counts bfloat16."""
    return dtype.kind == "f" or dtype == BFLOAT16


def arithmetic_dtype(dtype: DType) -> DType:
    """float32 for the 16-bit floats, and otherwise `dtype`."""
    return FLOATS[0] if dtype in HALVES else dtype


def result_type(*items: Any, by: Callable[..., DType] = np.result_type) -> DType:
    """NumPy's promotion of dtypes and Python numbers, except that integers never widen a float.

    Beside integers alone, a Python float has the default dtype. bfloat16 ranks as float16, and the two give float32.
    """
    floats = {item for item in items if isinstance(item, np.dtype) and is_float(item)}
    if not floats and not any(type(item) is float for item in items):
        return as_dtype(by(*items))
    common = floats.pop() if len(floats) == 1 else max(map(arithmetic_dtype, floats), default=default_dtype[0])
    result = by(*[FLOAT16 if common == BFLOAT16 else common] * len(items))
    return as_dtype(common if result.kind == "f" else result)


def as_array(data: Any, dtype: DTypeLike | None = None) -> Array:
    """`data` as an array of a supported dtype, which may share its memory. Arrays keep their dtype."""
    if isinstance(data, list | tuple):
        _require_plain_values(data)
    # PyTorch will not hand bfloat16 to NumPy.
    array = imported(data.cpu()) if _is_torch_bfloat16(data) else np.asarray(data)
    if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16:
        raise TypeError(f"cannot make a tensor of {type(data).__name__} (dtype {array.dtype}); pass real numbers")
    if dtype is None and (array.dtype.kind != "f" or _has_dtype(data)):
        dtype = array.dtype
    return array.astype(as_dtype(dtype), copy=False)


def _require_plain_values(items: Sequence[Any], depth: int = 0) -> None:
    """NumPy would gather the tensors in a list, and drop their gradients, without a word."""
    if not {*map(type, items)} <= {bool, int, float} and depth <= MAX_DIMS:
        for item in items:
            if isinstance(item, list | tuple):
                _require_plain_values(item, depth + 1)
            elif hasattr(item, "_spec") and (item.requires_grad or item.is_dist() or item._spec.layout.per_rank):
                raise TypeError("a list of tensors is not a tensor; join them with stack() or concat()")


def _is_torch_bfloat16(data: Any) -> bool:
    return not isinstance(data, np.ndarray) and str(getattr(data, "dtype", "")) == "torch.bfloat16"


def _has_dtype(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype")
