"""Random numbers that are a function of a key and each element's global index, and so the same on any layout."""

import math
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
from shardwise.kernels import Array
from shardwise.kernels.math import philox
from shardwise.kernels.ops import random
from shardwise.kernels.ops.elementwise import convert
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Function


def _distribution(name: str, draw: Function) -> Op:
    def infer(like: Meta, key: Meta) -> Meta:
        """Draws with the shape, dtype and layout of `like`.

        `key` is (seed, stream). For some rows of a larger whole, their dimension and their numbers in it follow.
        """
        if key.dtype != np.uint64 or key.ndim != 1 or key.size < 2:
            raise ValueError("key must be two or more uint64 numbers")
        return like

    infer.__name__ = infer.__qualname__ = name
    samples = [((4, 5, 3), np.array([7, 1], np.uint64)), ((), np.array([7, 2], np.uint64))]
    declared = op(spmd=Factors("..., _ -> ..."), constant="like key", samples=samples)(infer)

    @declared.kernel("cpu cuda", dtypes=FLOATS + HALVES, strided=True)
    def _(like: Array, key: Array, out: Array, boxes: Any) -> None:
        draws = np.empty(out.shape, np.float32, like=out) if out.dtype in HALVES else out
        digits = ml_dtypes.finfo(out.dtype).nmant + 1
        if len(key) == 2:
            random.fill(draw, key, boxes.out.start, boxes.out.global_shape, digits, draws)
        elif out.size:
            _fill_rows(draw, key, digits, draws)
        if draws is not out:
            convert(draws, out)

    return declared


def _fill_rows(draw: Function, key: Array, digits: int, out: Array) -> None:
    """A row's draws depend on its number, and neither on its place in `out` nor on the other rows there."""
    dim, numbers = int(key[2]), key[3:].astype(np.int64)
    if dim >= out.ndim or not len(numbers) or out.shape[dim] % len(numbers):
        raise ValueError(f"every one of the {len(numbers)} rows must draw equally many numbers; work row by row")
    before = math.prod(out.shape[:dim])
    runs = out.reshape(before * len(numbers), -1)
    starts = (numbers[None] * before + np.arange(before, like=out)[:, None]) * runs.shape[1]
    backend(out).random.loop(draw)(key, starts.ravel(), digits, runs)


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
