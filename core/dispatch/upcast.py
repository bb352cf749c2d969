"""The 16-bit floats are storage only: arithmetic on them runs in float32, and is rounded once at the end."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from shardwise.core.dispatch.planning import Call
from shardwise.core.opdef.kernel import Kernel, KernelKey
from shardwise.core.opdef.registry import registry
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import FLOATS, HALVES, DType, arithmetic_dtype, is_float, result_type
from shardwise.core.tensor.sparse import LocalRows
from shardwise.core.tree import leaves, map_leaves
from shardwise.dist.devices import CPU

Function = TypeVar("Function", bound=Callable[..., Any])

_ON_CPU = KernelKey(CPU, FLOATS[0])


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
    names = [name for name, _ in call.operands + call.outputs]
    parameters = schema.names + (() if kernel.returns else schema.outputs)
    # Only these arguments can need converting, each to the dtypes of its arrays.
    wanted = {
        parameters.index(name): [dtype for other, dtype in zip(names, taken, strict=True) if other == name]
        for name, dtype in zip(names, dtypes, strict=True)
        if dtype in HALVES and name in parameters
    }
    written = [position for position in wanted if position >= len(schema.names) or position in schema.updated]
    results = stored[len(call.operands) :]

    def run(*arguments: Any) -> Any:
        given = list(arguments)
        for position, own in wanted.items():
            given[position] = _as(arguments[position], iter(own), read=position < len(schema.names))
        returned = kernel.function(*given)
        for position in written:
            for target, source in zip(_listed(arguments[position]), _listed(given[position]), strict=True):
                if target is not source:
                    _copy(source, target)
        return _as(returned, iter(results), keeps_order=True) if kernel.returns else None

    return kernel._replace(function=run)


def _as(value: Any, dtypes: Iterator[DType], read: bool = True, keeps_order: bool = False) -> Any:
    """Each array takes the next of `dtypes`, if that only widens or rounds it. One that is not `read` comes empty."""
    if isinstance(value, LocalRows):
        return value._replace(value=_as(value.value, dtypes))
    if isinstance(value, list | tuple):
        items = [_as(item, dtypes, read, keeps_order) for item in value]
        return items if isinstance(value, list) else tuple(items)
    dtype = next(dtypes, None) if hasattr(value, "strides") else None
    if dtype is None or value.dtype == dtype or not (dtype in HALVES or value.dtype in HALVES):
        return value
    is_transposed = keeps_order and type(value) is np.ndarray and value.flags.fnc
    result = np.empty(value.shape, dtype, "F") if is_transposed else np.empty(value.shape, dtype, like=value)
    if read:
        _copy(value, result)
    return result


def _copy(source: Any, target: Any) -> None:
    """NumPy converts one number at a time, so on the CPU this looks up a kernel, as an operator looks up its op."""
    if type(target) is np.ndarray:
        registry.table["_convert"].kernels[_ON_CPU].function(source, target.dtype, target)
    else:
        with np.errstate(all="ignore"):
            target[...] = source


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _converted(tree: Any, sources: tuple[DType, ...], dtype: DType) -> Any:
    return map_leaves(lambda x: x.astype(dtype) if isinstance(x, Tensor) and x.dtype in sources else x, tree)
