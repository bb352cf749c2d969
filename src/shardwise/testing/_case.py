"""One sample of an op, with values drawn for it; and how a fault in it is shown."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shardwise.core._tensor import Tensor, as_tensor
from shardwise.core.declaration import Declaration
from shardwise.core.dtypes import DType
from shardwise.core.errors import describe
from shardwise.core.sparse import LocalRows, SelectedRows
from shardwise.dist.layout import Array

TOLERANCES = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-8}


class CheckError(AssertionError):
    """An op failed its check. The message has the smallest counterexample that was found."""


class Fault(Exception):
    def __init__(self, kind: str, *details: str) -> None:
        super().__init__(kind, *details)
        self.kind, self.details = kind, list(details)


@contextmanager
def under(circumstance: str) -> Iterator[None]:
    """Add where it happened to a fault; any other exception becomes one."""
    try:
        yield
    except Fault as fault:
        fault.details.insert(0, circumstance)
        raise
    except Exception as error:
        raise Fault(f"it raises {type(error).__name__}", circumstance, str(error)) from error


class Case(NamedTuple):
    op: Declaration
    values: list[Any]  # the sample: one value for each parameter
    operands: list[Any]  # arrays, LocalRows and Python numbers
    dtype: DType  # of the sample's floats

    @staticmethod
    def drawn(op: Declaration, values: list[Any], dtype: DType, sparse: Sequence[str] = ()) -> "Case":
        """The sample with its floats in `dtype`. Whatever the dtype, the draws are the same up to rounding."""
        operands = []
        for position, (name, operand) in enumerate(op.schema.operands(values)):
            rng = np.random.default_rng(position)
            if isinstance(operand, tuple):
                operand = np.asarray(rng.standard_normal(operand) if dtype.kind == "f" else rng.integers(0, 4, operand))
                operand = operand.astype(dtype)
            elif isinstance(operand, np.ndarray) and operand.dtype.kind == "f":
                operand = operand.astype(dtype)
            operands.append(_as_rows(np.asarray(operand), rng) if name in sparse else operand)
        return Case(op, values, operands, dtype)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.op.schema.operands(self.values)]

    def plain(self) -> list[Any]:
        """The operands as a user would pass them in one process."""
        return [as_argument(operand) for operand in self.operands]

    def call(self, operands: Sequence[Any]) -> list[Tensor]:
        """The op's results, as a flat list."""
        schema = self.op.schema
        return _flat(schema.call(self.op, schema.replace_operands(self.values, operands)))

    def __str__(self) -> str:
        schema = self.op.schema
        arguments = zip(schema.names, schema.replace_operands(self.values, self.plain()), strict=True)
        lines = [f"{self.op.name}({', '.join(f'{name}={describe(value)}' for name, value in arguments)})"]
        shown = [(n, x) for n, x in zip(self.names, self.operands, strict=True) if not isinstance(x, int | float)]
        return "\n".join(lines + [f"  {name} = {show(operand)}" for name, operand in shown])


def as_argument(operand: Any) -> Any:
    if isinstance(operand, LocalRows):
        return SelectedRows(*operand)
    return as_tensor(operand) if isinstance(operand, np.ndarray) else operand


def show(value: Any) -> str:
    if isinstance(value, LocalRows):
        return f"rows {show(value.rows)} of {value.height}: {show(value.value)}"
    return " ".join(np.array2string(np.asarray(value), precision=5, threshold=40, separator=", ").split())


def require_close(kind: str, what: str, found: Array, expected: Array, tolerance: float | None = None) -> None:
    """`tolerance` is relative to the largest expected value; by default it suits the dtype."""
    tolerance = TOLERANCES.get(found.dtype, 0) if tolerance is None else tolerance
    if found.shape != expected.shape:
        close = False
    elif not tolerance:
        close = np.array_equal(found, expected)
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
        close = np.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    if not close:
        raise Fault(kind, f"{what} is {show(found)}", f"but should be {show(expected)}")


def _as_rows(dense: Array, rng: np.random.Generator) -> LocalRows:
    """`dense` with its rows shuffled and repeated. All are listed, so that a lazy kernel equals the dense one."""
    height = len(dense)
    twice = rng.permutation(height)[: (height + 1) // 2]
    part = rng.integers(0, 3, dense[twice].shape).astype(dense.dtype)
    rest = dense.copy()
    rest[twice] -= part
    order = rng.permutation(height + len(twice))
    return LocalRows(np.concatenate([np.arange(height), twice])[order], np.concatenate([rest, part])[order], height)


def _flat(result: Any) -> list[Tensor]:
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in _flat(item)]
    return [] if result is None else [result]
