"""The 16-bit floats are storage only: arithmetic on them runs in float32, and is rounded once at the end."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from shardwise.core._tensor import Tensor
from shardwise.core.dtypes import FLOATS, HALVES, is_float, result_type
from shardwise.core.kernel import Kernel
from shardwise.core.planning import Call
from shardwise.core.sparse import LocalRows

Function = TypeVar("Function", bound=Callable[..., Any])


def widening(function: Function) -> Function:
    """For a formula of several ops: run it on float32 copies of 16-bit tensors, and round only its results."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        floats = [x.dtype for x in _tensors([*args, *kwargs.values()]) if is_float(x.dtype)]
        if not any(dtype in HALVES for dtype in floats):
            return function(*args, **kwargs)
        named = {name: _converted(value, HALVES, FLOATS[0]) for name, value in kwargs.items()}
        result = function(*_converted(list(args), HALVES, FLOATS[0]), **named)
        return _converted(result, FLOATS[:1], result_type(*floats))

    return cast(Function, run)


def adapted(kernel: Kernel, call: Call) -> Kernel:
    """`kernel`, made to serve a call with 16-bit operands or outputs."""
    if kernel.takes_halves or not any(value.dtype in HALVES for _, value in call.operands + call.outputs):
        return kernel
    schema, dtypes = call.schema, [meta.dtype for _, meta in call.outputs]
    first_output = len(schema.names)
    written = [*schema.updated, *range(first_output, first_output + len(schema.outputs) * (not kernel.returns))]

    def run(*arguments: Any) -> Any:
        wide = [_wide(value, read=position < first_output) for position, value in enumerate(arguments)]
        returned = kernel.function(*wide)
        with np.errstate(all="ignore"):
            for position in written:
                for target, source in zip(_listed(arguments[position]), _listed(wide[position]), strict=True):
                    if target is not source:
                        target[...] = source
            return _narrowed(returned, iter(dtypes)) if kernel.returns else None

    return kernel._replace(function=run)


def _wide(value: Any, read: bool) -> Any:
    if isinstance(value, LocalRows):
        return value._replace(value=_wide(value.value, read))
    if isinstance(value, list):
        return [_wide(item, read) for item in value]
    if not hasattr(value, "strides") or isinstance(value, np.generic) or value.dtype not in HALVES:
        return value
    return value.astype(np.float32, order="C") if read else np.empty(value.shape, np.float32, like=value)


def _narrowed(returned: Any, dtypes: Any) -> Any:
    if isinstance(returned, list | tuple):
        items = [_narrowed(item, dtypes) for item in returned]
        return items if isinstance(returned, list) else tuple(items)
    if hasattr(returned, "strides") and (dtype := next(dtypes, None)) in HALVES:
        return returned.astype(dtype)
    return returned


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tensors(values: list[Any]) -> list[Tensor]:
    return [item for value in values for item in _listed(value) if isinstance(item, Tensor)]


def _converted(value: Any, sources: tuple[Any, ...], dtype: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_converted(item, sources, dtype) for item in value)
    return value.astype(dtype) if isinstance(value, Tensor) and value.dtype in sources else value
