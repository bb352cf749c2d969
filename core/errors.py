"""Errors that name the op and its operands, wherever inside it they were raised."""

import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import DistAttr, Placement

# What bad input raises, most specific first.
INPUT_ERRORS = (np.exceptions.AxisError, IndexError, OverflowError, TypeError, ValueError)


def named(error: Exception, op: str, arguments: Iterable[tuple[str, Any]]) -> Exception:
    """`error`, restated as "op(operands): reason". When ops nest, the outermost is the one that the user called."""
    reason = getattr(error, "reason", None) or str(error)
    shown = ", ".join(f"{name}={describe(value)}" for name, value in arguments if value is not None)
    kind = next(kind for kind in INPUT_ERRORS if isinstance(error, kind))
    restated: Any = kind(f"{op}({shown}): {reason}")
    restated.reason = reason
    return restated.with_traceback(error.__traceback__)


class naming:
    """Restate the input errors of a block as errors of `op`."""

    def __init__(self, op: str, /, **arguments: Any) -> None:
        self._op, self._arguments = op, arguments

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, INPUT_ERRORS):
            raise named(error, self._op, self._arguments.items()) from None


def describe(value: Any) -> str:
    """An argument in a few words. It never communicates."""
    if hasattr(value, "_spec"):
        return str(value._spec)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple) and len(value) <= 8 and (isinstance(value, list) or _has_arrays(value)):
        return f"[{', '.join(map(describe, value))}]"
    if hasattr(value, "_as_operand") or isinstance(value, Placement | ProcessMesh | DistAttr | np.dtype | slice):
        return repr(value)
    return reprlib.repr(value)


def _has_arrays(values: Iterable[Any]) -> bool:
    return any(hasattr(value, "_spec") or isinstance(value, np.ndarray) for value in values)
