"""Random numbers that are a function of a key and each element's global index, and so the same on any layout."""

from typing import Any

import ml_dtypes
import numpy as np

from shardwise.core import (
    FLOATS,
    HALVES,
    Factors,
    Meta,
    Op,
    Tensor,
    arithmetic_dtype,
    composite,
    hookimpl,
    is_float,
    op,
    ops,
    placeholder,
    tiling_of,
)
from shardwise.kernels import philox, random
from shardwise.kernels.devices import BOTH
from shardwise.kernels.jit import Array, Function


def _distribution(name: str, draw: Function) -> Op:
    def infer(like: Meta, key: Meta) -> Meta:
        """Draws with the shape, dtype and layout of `like`. `key` is (seed, stream)."""
        if key != Meta((2,), np.dtype(np.uint64)):
            raise ValueError("key must be two uint64 numbers")
        return like

    infer.__name__ = infer.__qualname__ = name
    samples = [((4, 5, 3), np.array([7, 1], np.uint64)), ((), np.array([7, 2], np.uint64))]
    declared = op(spmd=Factors("..., _ -> ..."), constant="like key", samples=samples)(infer)

    @declared.kernel(BOTH, dtypes=FLOATS + HALVES, strided=True)
    def _(like: Array, key: Array, out: Array, boxes: Any) -> None:
        draws = np.empty(out.shape, np.float32, like=out) if out.dtype in HALVES else out
        random.fill(draw, key, boxes.out.start, boxes.out.global_shape, ml_dtypes.finfo(out.dtype).nmant + 1, draws)
        if draws is not out:
            out[...] = draws

    return declared


_uniform, _normal = _distribution("_uniform", philox.uniform), _distribution("_normal", philox.normal)


@composite(constant="key", samples=[((5, 3), 0.4, np.array([7, 1], np.uint64))])
def _dropout(x: Tensor, p: float, key: Tensor) -> Tensor:
    if not is_float(x.dtype):
        raise TypeError("x must be floats; convert with astype()")
    draws = _uniform(placeholder(tiling_of(x).with_partial(()), arithmetic_dtype(x.dtype), device=x.device), key)
    return ops.where(draws >= p, x, 0) * (1 / (1 - p) if p < 1 else 0.0)


OPS = [_uniform, _normal, _dropout]


@hookimpl
def register_ops() -> list[Any]:
    return OPS
