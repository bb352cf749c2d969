"""The mode of SHARDWISE_CHECK=full: it logs checksums of operands for ranks to compare, and catches the first NaN."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

from shardwise.core.dispatch.mode import Gradients, Mode
from shardwise.core.dispatch.op_plan import Kind, OpPlan
from shardwise.core.opdef.kernel import Kernel
from shardwise.core.tensor._tensor import Tensor, piece_of
from shardwise.core.tensor.dtypes import DType, is_float
from shardwise.core.tree import leaves
from shardwise.dist.devices import is_array
from shardwise.dist.guard.checksums import Entry
from shardwise.dist.guard.fingerprint import fingerprint, stable_hash
from shardwise.dist.guard.sites import user_line
from shardwise.dist.layout.mesh import coordinate_of
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import current_transport

# The kernels that have made a NaN within `_as_one_op`.
_suspects: ContextVar[list[str] | None] = ContextVar("suspects", default=None)


class Audit(Mode):
    def plan(self, op: Any, arguments: list[Any], plan: OpPlan) -> OpPlan:
        return _AuditedPlan(plan)

    def kernel(self, op: Any, call: Any, kernel: Kernel, dtypes: list[DType]) -> Kernel:
        culprit = f"{op.name}({', '.join(str(spec) for _, spec in call.operands)})"

        def run(*arguments: Any) -> Any:
            was_clean = not _has_nan(arguments[: len(op.schema.names)])
            returned = kernel.function(*arguments)
            if was_clean and _has_nan([arguments, returned if kernel.returns else None]):
                if (suspects := _suspects.get()) is None:
                    raise _nan_error(culprit)
                suspects.append(culprit)
            return returned

        return kernel._replace(function=run)

    def gradient(self, node: Any, compute: Callable[[], Gradients]) -> Gradients:
        return _as_one_op(f"the gradient of {node.op.name}", compute)


class _AuditedPlan:
    def __init__(self, plan: Any) -> None:
        self._plan = plan
        self.kind: Kind = plan.kind

    def run(self, op: Any, values: list[Any], operands: list[Any]) -> Any:
        plan = self._plan
        if self.kind == "kernel":
            if plan.distributed:
                tensors, names = plan.as_tensors(operands), [name for name, _ in op.schema.operands(values)]
                # Operands with no mesh are left out of the call's name, since they are what may differ.
                call = stable_hash(repr([plan.lineage, [x._lineage for x in tensors]]))
                # A parameter's initializer starts from no lineage, and each rank runs it when it first reads the value.
                if any(x._lineage for x in tensors):
                    _log_checksums(op.name, call, zip(names, tensors, strict=True))
            return plan.run(op, values, operands)
        result = _as_one_op(op.name, partial(plan.run, op, values, operands))
        if self.kind == "collective":
            for output in leaves(result):
                if output is not None and output.is_dist():
                    _log_checksums(op.name, output._lineage, [("its result", output)])
        return result


def expecting_nan(expected: bool) -> setting:
    """If `expected`, NaN is no error within this block."""
    return setting(_suspects, [] if expected else _suspects.get())


def _log_checksums(op: str, call: int, named: Iterable[tuple[str, Tensor]]) -> None:
    """Ranks that hold the same block of an operand, as all do of a number, must hold the same values."""
    transport, site, named = current_transport.get(), user_line(), list(named)
    meshes = [tensor._spec.layout.mesh for _, tensor in named]  # a number has none, and is shared by the others' ranks
    for position, (name, tensor) in enumerate(named):
        array: Any
        array, tiling, *_ = piece_of(tensor)
        if is_array(array) and not tiling.layout.per_rank:
            here = coordinate_of(tiling.layout.mesh, transport.rank) or ()
            block = tiling.box(here), [here[axis] for axis in tiling.layout.partial], meshes
            shown = f"= {array.item()}" if array.size == 1 else f"({tensor._spec})"
            entry = Entry(f"{call} {position} {block}", fingerprint(array), f"{op} with {name} {shown}", site)
            transport.guard.checksums.add(entry)


def _as_one_op(name: str, compute: Callable[[], Any]) -> Any:
    """A formula may make a NaN and then mask it, so within one, a NaN counts only if it reaches the result."""
    if _suspects.get() is not None:
        return compute()
    suspects: list[str] = []
    with setting(_suspects, suspects):
        result = compute()
    if suspects and _has_nan(result):
        raise _nan_error(f"{name}, in {suspects[0]},")
    return result


def _has_nan(values: Any) -> bool:
    """In this rank's shards of the tensors and arrays among `values`."""
    arrays: Iterable[Any] = (piece_of(x).array if isinstance(x, Tensor) else x for x in leaves(values))
    return any(is_array(array) and is_float(array.dtype) and bool((array != array).any()) for array in arrays)


def _nan_error(culprit: str) -> FloatingPointError:
    return FloatingPointError(
        f"{culprit} at {user_line()} is the first op to produce a NaN; check that its operands are finite and within "
        f"its domain. SHARDWISE_CHECK=full makes this an error"
    )
