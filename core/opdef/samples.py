"""The example arguments that an op declares."""

from typing import Any

import numpy as np

from shardwise.core.opdef.schema import Schema
from shardwise.core.tensor._tensor import placeholder
from shardwise.core.tensor.dtypes import DType
from shardwise.dist.layout.tiling import Tiling

# The arguments of one call, by position or by name. For a tensor, a tuple is the shape of random floats, and an
# array or a number stands for itself; for a list of tensors, a list of those.
Sample = tuple[Any, ...] | dict[str, Any]


def sample_values(schema: Schema, sample: Sample) -> list[Any]:
    """One value for each parameter, in order."""
    try:
        if not isinstance(sample, tuple | dict):
            raise TypeError("it must be a tuple or a dict of arguments")
        bound = schema.signature.bind(**sample) if isinstance(sample, dict) else schema.signature.bind(*sample)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        schema.check_types(values)
        for name, operand in schema.operands(values):
            is_shape = isinstance(operand, tuple) and all(isinstance(n, int) and n >= 0 for n in operand)
            if not is_shape and not isinstance(operand, np.ndarray | int | float):
                raise TypeError(f"{name} must be a shape, an array or a number")
    except TypeError as error:
        raise schema.error("samples", f"{sample!r} is not a call of this op: {error}") from None
    return values


def with_placeholders(schema: Schema, sample: Sample, dtype: DType) -> list[Any]:
    """The sample's values, with tensors that are good enough for infer-meta."""

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, tuple):
            return placeholder(Tiling.of(None, operand), dtype)
        if isinstance(operand, np.ndarray):
            return placeholder(Tiling.of(None, operand.shape), dtype if operand.dtype.kind == "f" else operand.dtype)
        return operand

    values = sample_values(schema, sample)
    return schema.replace_operands(values, [stand_in(operand) for _, operand in schema.operands(values)])
