"""The common layers. Their parameters have no values until first read, so that each rank creates only its shard."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from shardwise._functions.creation import filled
from shardwise._functions.random import normal, uniform
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import as_array, as_dtype, get_default_dtype, is_float
from shardwise.core.tensor.meta import checked_shape
from shardwise.core.tensor.parameter import Initializer, Parameter, convert
from shardwise.dist.layout.tiling import Tiling
from shardwise.nn import functional as F
from shardwise.nn._module import Module


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape [n_in, n_out]. Both start uniform within 1 / sqrt(n_in)."""

    def __init__(self, n_in: int, n_out: int, bias: bool = True, *, dtype: DTypeLike | None = None) -> None:
        require_sizes(self, n_in=n_in, n_out=n_out)
        self.weight = parameter((n_in, n_out), for_inputs(n_in), dtype)
        self.bias = parameter((n_out,), for_inputs(n_in), dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def _check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        value, shape = state.get(f"{prefix}weight"), self.weight.shape
        if any(kind.__module__ == "torch" for kind in type(value).__mro__) and self.weight.size > 1:
            # A square one fits either way, but PyTorch's own is contiguous, and its `.T` is not.
            array = as_array(value)
            if array.shape == shape[::-1] and (array.shape != shape or array.flags.c_contiguous):
                raise ValueError(
                    f"{prefix}weight is a PyTorch tensor, and PyTorch's Linear stores [out, in] where this one stores "
                    f"[in, out]; pass its .T, or its numpy() if it is [in, out] already"
                )


class Embedding(Module):
    """A table of `count` vectors, which start standard normal. If `sparse`, its gradient lists only the rows used."""

    def __init__(self, count: int, width: int, sparse: bool = False, *, dtype: DTypeLike | None = None) -> None:
        require_sizes(self, count=count, width=width)
        if not isinstance(sparse, bool | np.bool_):
            raise TypeError(f"Embedding: sparse must be a bool, got {sparse!r}; for a padding_idx, mask with sw.where")
        self.weight, self.sparse = parameter((count, width), normal(), dtype), bool(sparse)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight, sparse=self.sparse)


class LayerNorm(Module):
    """Zero mean and unit variance over the last dimension, then a learned scale and shift."""

    def __init__(self, width: int, eps: float = 1e-5, *, dtype: DTypeLike | None = None) -> None:
        require_sizes(self, width=width)
        self.weight, self.bias = parameter((width,), filled(1), dtype), parameter((width,), filled(0), dtype)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Unit root mean square over the last dimension, then a learned scale."""

    def __init__(self, width: int, eps: float = 1e-6, *, dtype: DTypeLike | None = None) -> None:
        require_sizes(self, width=width)
        self.weight, self.eps = parameter((width,), filled(1), dtype), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight, self.eps)


class Dropout(Module):
    """`functional.dropout` while training, and nothing in evaluation."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self.training)


class GELU(Module):
    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, self.approximate)


class ReLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


class SiLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)


class Sigmoid(Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.sigmoid(x)


class Tanh(Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.tanh(x)


class Identity(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x


def parameter(shape: tuple[int, ...], initializer: Initializer, dtype: DTypeLike | None = None) -> Parameter:
    """Its values are drawn in the default dtype and then converted, so that `dtype` changes only their rounding."""
    made = Parameter._lazy(Tiling.of(None, checked_shape(shape)), get_default_dtype(), initializer)
    if dtype is not None:
        if not is_float(as_dtype(dtype)):
            raise TypeError(f"a layer's dtype must be a float dtype, got {as_dtype(dtype)}")
        convert(made, as_dtype(dtype), made.device)
    return made


def for_inputs(count: int) -> Initializer:
    """Uniform within 1 / sqrt(count), so that a sum over `count` inputs keeps their scale."""
    draw, bound = uniform(), 1 / math.sqrt(count)
    return lambda template: (draw(template) - 0.5) * (2 * bound)


def require_sizes(layer: Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"{type(layer).__name__}: {name} must be a positive integer, got {size!r}")
