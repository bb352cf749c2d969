"""Errors that name the op and its operands, wherever inside it they were raised."""

import reprlib
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardwise.core.tensor.tensor_like import TensorLike
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import DistAttr, Placement

# What bad input raises, most specific first.
INPUT_ERRORS = (np.exceptions.AxisError, IndexError, OverflowError, TypeError, ValueError)
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "shardwise"} - {"__main__"}


def name_error(error: Exception, op: str, arguments: Iterable[tuple[str, Any]]) -> None:
    """Raise `error` again as "op(operands): reason". When ops nest, the outermost is the one that the user called.

    An error of the user's own class must stay catchable. It only gets a note, and the caller lets it go on.
    """
    shown = ", ".join(f"{name}={describe(value)}" for name, value in arguments if value is not None)
    if type(error).__module__.partition(".")[0] not in _LIBRARIES:
        error.add_note(f"in {op}({shown})")
        return
    reason = getattr(error, "reason", None) or str(error)
    kind = next(kind for kind in INPUT_ERRORS if isinstance(error, kind))
    restated: Any = kind(f"{op}({shown}): {reason}")
    restated.reason = reason
    raise restated.with_traceback(error.__traceback__) from None


class naming:
    """Restate the input errors of a block as errors of `op`."""

    def __init__(self, op: str, /, **arguments: Any) -> None:
        self._op, self._arguments = op, arguments

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, INPUT_ERRORS):
            name_error(error, self._op, self._arguments.items())


def describe(value: Any) -> str:
    """An argument in a few words. It never communicates."""
    if hasattr(value, "_spec"):
        return str(value._spec)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple) and len(value) <= 8 and (isinstance(value, list) or _has_arrays(value)):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, TensorLike | Placement | ProcessMesh | DistAttr | np.dtype | slice):
        return repr(value)
    return reprlib.repr(value)


def _has_arrays(values: Iterable[Any]) -> bool:
    return any(hasattr(value, "_spec") or isinstance(value, np.ndarray) for value in values)
