"""The plugin of the first manual, word for word. It must keep working, so never update it."""

import numba
import numpy as np

import shardwise as sw
from shardwise import Factors, Meta


@sw.op(spmd=Factors("... c -> ... c", whole="c"), samples=[((5, 3),), ((2, 3, 4), 0.5)])
def row_scale(x: Meta, eps: float = 1e-6) -> Meta:
    """Each row, over the sum of its absolute values."""
    if x.ndim == 0:
        raise ValueError("x needs a last dimension")
    return x


@row_scale.kernel("cpu", dtypes=sw.FLOATS)
@numba.njit
def _(x, eps, out):
    for row in np.ndindex(x.shape[:-1]):
        out[row] = x[row] / (np.abs(x[row]).sum() + eps)


@row_scale.grad
def _(grad, x, eps, out):
    along = (grad * out).sum(-1, keepdims=True)
    return (grad - sw.sign(x) * along) / (x.abs().sum(-1, keepdims=True) + eps)


@sw.hookimpl
def register_ops():
    return [row_scale]
