"""What SHARDWISE_CHECK=full adds to each op: noting its operands for ranks to compare, and catching the first NaN."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from shardwise.core.tensor._tensor import Tensor, piece_of
from shardwise.core.tensor.dtypes import is_float
from shardwise.dist.guard.checksums import Entry
from shardwise.dist.guard.fingerprint import fingerprint
from shardwise.dist.guard.sites import user_line
from shardwise.dist.layout.mesh import coordinate_of
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import current_transport

_suspects: ContextVar[list[str] | None] = ContextVar("suspects", default=None)  # within `as_one_op`


def note(op: str, lineage: int, named: Iterable[tuple[str, Tensor]]) -> None:
    """Ranks that hold the same block of an operand, as all do of a number, must hold the same values."""
    transport, site, named = current_transport.get(), user_line(), list(named)
    meshes = [tensor._spec.layout.mesh for _, tensor in named]  # a number has none, and is shared by the others' ranks
    for position, (name, tensor) in enumerate(named):
        array: Any
        array, tiling, *_ = piece_of(tensor)
        if _is_array(array) and not tiling.layout.per_rank:
            here = coordinate_of(tiling.layout.mesh, transport.rank) or ()
            block = tiling.box(here), [here[axis] for axis in tiling.layout.partial], meshes
            shown = f"= {array.item()}" if array.size == 1 else f"({tensor._spec})"
            entry = Entry(f"{lineage} {position} {block}", fingerprint(array), f"{op} with {name} {shown}", site)
            transport.guard.checksums.add(entry)


def has_nan(value: Any) -> bool:
    """In this rank's pieces."""
    if isinstance(value, list | tuple):
        return any(map(has_nan, value))
    if isinstance(value, Tensor):
        return has_nan(piece_of(value).array)
    return _is_array(value) and is_float(value.dtype) and bool((value != value).any())


def found_nan(op: str, operands: Sequence[Tensor]) -> None:
    """A kernel has made NaN out of operands that had none."""
    call, suspects = f"{op}({', '.join(str(operand._spec) for operand in operands)})", _suspects.get()
    if suspects is None:
        raise _nan_error(call)
    suspects.append(call)


def as_one_op(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A formula may make a NaN and then mask it, so within one, a NaN counts only if it reaches the result."""
    if _suspects.get() is not None:
        return function(*arguments)
    suspects: list[str] = []
    with setting(_suspects, suspects):
        result = function(*arguments)
    if suspects and has_nan(result):
        raise _nan_error(f"{name}, in {suspects[0]},")
    return result


def expecting_nan(expected: bool) -> setting:
    """If `expected`, NaN is no error within this block."""
    return setting(_suspects, [] if expected else _suspects.get())


def _is_array(value: Any) -> bool:
    return hasattr(value, "strides")


def _nan_error(culprit: str) -> FloatingPointError:
    return FloatingPointError(
        f"{culprit} at {user_line()} is the first op to produce a NaN; check that its operands are finite and within "
        f"its domain. SHARDWISE_CHECK=full makes this an error"
    )
