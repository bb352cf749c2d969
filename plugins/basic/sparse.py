"""The elementwise ops that take a `SelectedRows`, and map its stored values."""

from collections.abc import Callable
from typing import Any

from shardwise.core import SelectedRows, Tensor, as_tensor


def extend(ops: Any) -> None:
    """All but `clip` keep the rows as they are, repeats included."""
    for op in (ops.square, ops.sqrt, ops.isnan, ops.isinf, ops.isfinite):
        op.when_sparse("x")(_on_values(op))
    ops.clip.when_sparse("x")(lambda x, min, max: _on_values(lambda value: ops.clip(value, min, max))(x.merged()))
    ops.multiply.when_sparse("x")(lambda x, y: _on_values(lambda value: value * _one_number(y))(x))


def _on_values(function: Callable[[Tensor], Tensor]) -> Callable[[SelectedRows], SelectedRows]:
    return lambda x: SelectedRows(x.rows, function(x.value), x.height)


def _one_number(y: Any) -> Any:
    if as_tensor(y).size != 1:
        raise ValueError("a SelectedRows can be multiplied only by one number; convert it with to_dense()")
    return y
