"""Declaring ops that work element by element, with NumPy's broadcasting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.core import Factors, Meta, Op, Tensor, op, result_type
from shardwise.kernels import elementwise
from shardwise.kernels.runtime.jit import Function
from shardwise.plugins.halves import widens_on_cpu

POSITIVE = np.linspace(0.3, 2.5, 15).reshape(5, 3)
_PAIRS = [((5, 3), (5, 3)), ((4, 1, 3), (5, 1)), ((5, 3), ()), ((), (4,))]


def broadcast(*operands: Meta | Tensor) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise ValueError("the shapes do not broadcast: from the right, lengths must be equal or 1") from None


def unary(
    like: np.ufunc, function: Function | None = None, name: str = "", linear: str = "", sample: Any = (5, 3)
) -> Op:
    """An op with the dtypes of the ufunc `like`, and by default its name and values."""

    def infer(x: Meta) -> Meta:
        return Meta(x.shape, _result_dtype(like, x))

    infer.__name__ = infer.__qualname__ = name or like.__name__
    declared = op(spmd=Factors("... -> ...", linear=linear), samples=[(sample,)])(infer)
    widens_on_cpu(declared, strided=True)(elementwise(function or like))
    return declared


def binary(
    like: np.ufunc,
    function: Function | None = None,
    linear: str = "",
    samples: Sequence[Any] = _PAIRS,
    kernel: Callable[[Function], Function] = elementwise,
) -> Op:
    """An op with the name and dtypes of the ufunc `like`, and by default its values."""

    def infer(x: Meta, y: Meta) -> Meta:
        return Meta(broadcast(x, y), _result_dtype(like, x, y))

    infer.__name__ = infer.__qualname__ = like.__name__
    declared = op(spmd=Factors("..., ... -> ...", linear=linear), samples=samples)(infer)
    widens_on_cpu(declared, strided=True)(kernel(function or like))
    return declared


def _result_dtype(like: np.ufunc, *operands: Meta) -> np.dtype[Any]:
    try:
        return result_type(*(x.dtype for x in operands), by=lambda *dtypes: like.resolve_dtypes((*dtypes, None))[-1])
    except TypeError:
        raise TypeError("it is not defined for these dtypes; convert with astype()") from None
