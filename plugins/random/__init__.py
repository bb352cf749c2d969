"""Random numbers that are a function of a key and each element's global index, and so the same on any layout."""

from typing import Any

import numpy as np

from shardwise.core import FLOATS, Factors, Meta, Op, hookimpl, op
from shardwise.kernels.cpu import random
from shardwise.kernels.jit import Array, Function


def _distribution(name: str, fill: Function) -> Op:
    def infer(like: Meta, key: Meta) -> Meta:
        """Draws with the shape, dtype and layout of `like`. `key` is (seed, stream)."""
        if key != Meta((2,), np.dtype(np.uint64)):
            raise ValueError("key must be two uint64 numbers")
        return like

    infer.__name__ = infer.__qualname__ = name
    samples = [((4, 5, 3), np.array([7, 1], np.uint64)), ((), np.array([7, 2], np.uint64))]
    declared = op(spmd=Factors("..., _ -> ..."), constant="like key", samples=samples)(infer)

    @declared.kernel("cpu", dtypes=FLOATS, strided=True)
    def _(like: Array, key: Array, out: Array, boxes: Any) -> None:
        fill(key, boxes.out.start, boxes.out.global_shape, out)

    return declared


OPS = [_distribution("_uniform", random.uniform), _distribution("_normal", random.normal)]


@hookimpl
def register_ops() -> list[Any]:
    return OPS
