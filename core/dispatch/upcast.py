"""The 16-bit floats are storage only: arithmetic on them runs in float32, and is rounded once at the end."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from shardwise.core.dispatch.planning import Call
from shardwise.core.opdef.kernel import Kernel
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import FLOATS, HALVES, DType, arithmetic_dtype, is_float, result_type
from shardwise.core.tensor.sparse import LocalRows
from shardwise.core.tree import leaves, map_leaves

Function = TypeVar("Function", bound=Callable[..., Any])


def widening(function: Function) -> Function:
    """For a formula of several ops: run it on float32 copies of 16-bit tensors, and round only its results."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        floats = [x.dtype for x in leaves([args, kwargs]) if isinstance(x, Tensor) and is_float(x.dtype)]
        if not any(dtype in HALVES for dtype in floats):
            return function(*args, **kwargs)
        args, kwargs = _converted([args, kwargs], HALVES, FLOATS[0])
        return _converted(function(*args, **kwargs), FLOATS[:1], result_type(*floats))

    return cast(Function, run)


def adapted(kernel: Kernel, call: Call, stored: Sequence[DType] | None = None) -> Kernel:
    """`kernel`, made to serve a call with 16-bit operands or outputs.

    `stored` has the dtypes of their buffers, in which the terms of a 16-bit partial sum are float32.
    """
    dtypes = [value.dtype for _, value in call.operands + call.outputs]
    stored = dtypes if stored is None else stored
    if kernel.widens or not any(dtype in HALVES for dtype in dtypes) or (kernel.takes_16_bits and stored == dtypes):
        return kernel
    schema, taken = call.schema, dtypes if kernel.takes_16_bits else [*map(arithmetic_dtype, dtypes)]
    outputs = range(len(schema.names), len(schema.names) + len(schema.outputs) * (not kernel.returns))
    tensors = [*schema.positions(schema.tensors, "tensors"), *outputs]

    def run(*arguments: Any) -> Any:
        given, wanted = list(arguments), iter(taken)
        with np.errstate(all="ignore"):
            for position in tensors:
                given[position] = _as(arguments[position], wanted, read=position not in outputs)
        returned = kernel.function(*given)
        with np.errstate(all="ignore"):
            for position in (*schema.updated, *outputs):
                for target, source in zip(_listed(arguments[position]), _listed(given[position]), strict=True):
                    if target is not source:
                        target[...] = source
            return _as(returned, iter(stored[len(call.operands) :])) if kernel.returns else None

    return kernel._replace(function=run)


def _as(value: Any, dtypes: Iterator[DType], read: bool = True) -> Any:
    """Each array takes the next of `dtypes`, if that only widens or rounds it. One that is not `read` comes empty."""
    if isinstance(value, LocalRows):
        return value._replace(value=_as(value.value, dtypes))
    if isinstance(value, list | tuple):
        items = [_as(item, dtypes, read) for item in value]
        return items if isinstance(value, list) else tuple(items)
    dtype = next(dtypes, None) if hasattr(value, "strides") else None
    if dtype is None or value.dtype == dtype or not (dtype in HALVES or value.dtype in HALVES):
        return value
    return value.astype(dtype, order="C") if read else np.empty(value.shape, dtype, like=value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _converted(tree: Any, sources: tuple[DType, ...], dtype: DType) -> Any:
    return map_leaves(lambda x: x.astype(dtype) if isinstance(x, Tensor) and x.dtype in sources else x, tree)
