"""Tensors that a module owns and an optimizer trains."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from shardwise.core.errors import naming
from shardwise.core.parallel.zero import ZeroSpec
from shardwise.core.tensor._tensor import Tensor, as_tensor, piece_of, placed_copy
from shardwise.core.tensor.dtypes import DType, arithmetic_dtype
from shardwise.core.tensor.sparse import densified
from shardwise.dist.devices import CPU
from shardwise.dist.guard.lineage import blank_leaf
from shardwise.dist.layout.tiling import Piece, Tiling

Initializer = Callable[[Tensor], Tensor]  # from a placeholder to values of its shape, dtype and layout

# Every live module that has members, by id. An optimizer is given bare parameters, and finds their names here.
live_modules: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Fleeting(partial[Tensor]):
    """An initializer whose source will not last. Whoever gives it to a tensor reads that one soon, but no copy."""


class Parameter(Tensor):
    """A leaf tensor that `nn.Module` counts among its parameters. It starts with the value and layout of `data`."""

    _placed_from: "weakref.ref[Parameter] | None" = None  # if shard_tensor made it from another
    _superseded = False  # whether a module has dropped it for such a copy

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        with naming("Parameter", data=data):
            source = as_tensor(data)
            hold_copy(self, source, declared_tiling(source))
            self.requires_grad = requires_grad

    @classmethod
    def _lazy(cls, tiling: Tiling, dtype: DType, initializer: Initializer) -> Self:
        """A parameter with no values until they are first read, when each rank creates only its own shard."""
        parameter = cls.__new__(cls)
        hold_lazily(parameter, tiling, dtype, CPU, initializer)
        parameter.requires_grad = True
        return parameter


def hold_copy(tensor: Tensor, source: Tensor, tiling: Tiling, device: str | None = None) -> None:
    """Give `tensor` the value of `source`, which may be itself, under `tiling`. A lazy value stays lazy."""
    if (zero := tensor._zero) is not None:
        zero = ZeroSpec.of(tiling, zero.stage, zero.axis_name, zero.prefetcher)
        zero.attach(tensor)
        tiling = zero.stored
    if source._initializer is None or (isinstance(source._initializer, Fleeting) and tensor is not source):
        lineage = 0 if tiling.layout.mesh is None else source._identity()
        tensor._hold(placed_copy(piece_of(source, rounded=False)._replace(lineage=lineage), tiling, device))
    else:
        tensor._lineage = source._lineage
        hold_lazily(tensor, tiling, source.dtype, device or source.device, source._initializer)
    if tensor.grad is not None:
        grad = densified(tensor.grad, Tiling.of(None, tensor.shape))
        grad = grad.astype(arithmetic_dtype(tensor.dtype)).to(tensor.device)
        tensor.grad = grad._resharded(tiling.with_partial(()))


def declared_tiling(parameter: Tensor) -> Tiling:
    """The layout that the user gave it, though ZeRO may store it split further."""
    return parameter._tiling if parameter._zero is None else parameter._zero.declared


def convert(parameter: Tensor, dtype: DType, device: str) -> None:
    """Change a leaf's dtype and device, and its gradient's, keeping its identity. A lazy value stays lazy."""
    initializer, original, grad, tiling = parameter._initializer, parameter.dtype, parameter.grad, parameter._tiling
    if initializer is None:
        parameter._hold(piece_of(parameter.detach().astype(dtype).to(device), tiling))
    else:
        hold_lazily(parameter, tiling, dtype, device, lambda like: initializer(like.astype(original)).astype(dtype))
    parameter.grad = None if grad is None else grad.astype(arithmetic_dtype(dtype)).to(device)


def restorer(tensor: Tensor) -> Callable[[], None]:
    """A function that gives `tensor` its present value back. It copies nothing, and a lazy value stays lazy."""
    if tensor._initializer is None:
        return partial(tensor._hold, piece_of(tensor, rounded=False))
    return partial(hold_lazily, tensor, tensor._tiling, tensor.dtype, tensor.device, tensor._initializer)


def hold_lazily(tensor: Tensor, tiling: Tiling, dtype: DType, device: str, initializer: Initializer) -> None:
    """Drop the value of `tensor`, for one that `initializer` makes when it is first read."""
    lineage = blank_leaf(tiling.layout.mesh) and (tensor._lineage or 1)
    tensor._hold(Piece(None, tiling, dtype, lineage, device))
    tensor._initializer = initializer
