"""The common layers. Their parameters have no values until first read, so that each rank creates only its piece."""

import math
from numbers import Integral
from typing import Literal

from shardwise._creation import filled
from shardwise._random import normal, uniform
from shardwise.core._tensor import Tensor
from shardwise.core.dtypes import get_default_dtype
from shardwise.core.meta import checked_shape
from shardwise.core.parameter import Initializer, Parameter
from shardwise.dist.layout import Tiling
from shardwise.nn import functional as F
from shardwise.nn._module import Module


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape [n_in, n_out]. Both start uniform within 1 / sqrt(n_in)."""

    def __init__(self, n_in: int, n_out: int, bias: bool = True) -> None:
        require_sizes(self, n_in=n_in, n_out=n_out)
        self.weight = parameter((n_in, n_out), for_inputs(n_in))
        self.bias = parameter((n_out,), for_inputs(n_in)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of `count` vectors, which start standard normal. If `sparse`, its gradient lists only the rows used."""

    def __init__(self, count: int, width: int, sparse: bool = False) -> None:
        require_sizes(self, count=count, width=width)
        self.weight, self.sparse = parameter((count, width), normal()), bool(sparse)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight, sparse=self.sparse)


class LayerNorm(Module):
    """Zero mean and unit variance over the last dimension, then a learned scale and shift."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        require_sizes(self, width=width)
        self.weight, self.bias, self.eps = parameter((width,), filled(1)), parameter((width,), filled(0)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Unit root mean square over the last dimension, then a learned scale."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        require_sizes(self, width=width)
        self.weight, self.eps = parameter((width,), filled(1)), eps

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


def parameter(shape: tuple[int, ...], initializer: Initializer) -> Parameter:
    return Parameter._lazy(Tiling.of(None, checked_shape(shape)), get_default_dtype(), initializer)


def for_inputs(count: int) -> Initializer:
    """Uniform within 1 / sqrt(count), so that a sum over `count` inputs keeps their scale."""
    draw, bound = uniform(), 1 / math.sqrt(count)
    return lambda template: (draw(template) - 0.5) * (2 * bound)


def require_sizes(layer: Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"{type(layer).__name__}: {name} must be a positive integer, got {size!r}")
