"""What the update ops ask of their operands."""

from collections.abc import Callable, Sequence

import numpy as np

from shardwise.core import FLOATS, HALVES, Meta, Op, arithmetic_dtype, is_float
from shardwise.kernels.runtime.jit import Function

SHAPE = (5, 3)
POSITIVE = np.linspace(0.1, 2, 15).reshape(SHAPE)

# Kernels take 16-bit floats as they are, or a sparse step would convert the whole table.
STORED = FLOATS + HALVES


def check_update(
    param: Meta, alike: Sequence[Meta | None], numbers: Sequence[Meta], master_param: Meta | None, multi_precision: bool
) -> None:
    if not is_float(param.dtype):
        raise TypeError("param must be floats; convert with astype()")
    wide = Meta(param.shape, arithmetic_dtype(param.dtype))
    if any(other not in (None, param, wide) for other in alike):
        raise ValueError("the gradient and the state must have the parameter's shape and dtype, or float32 for 16 bits")
    if any(number.size != 1 or not is_float(number.dtype) for number in numbers):
        raise ValueError("the learning rate and any powers of beta must each be one float")
    if multi_precision and master_param != wide:
        raise ValueError(f"multi_precision needs a master_param of {wide}")


def dense_and_sparse(declared: Op) -> Callable[[Function], Function]:
    """Declare one function as the kernel for a dense `grad`, and for a `SelectedRows`."""
    return lambda kernel: declared.kernel("cpu cuda", dtypes=STORED)(
        declared.kernel("cpu cuda", dtypes=STORED, sparse="grad")(kernel)
    )
