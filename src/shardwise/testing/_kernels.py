"""Running a kernel on poisoned memory: it must fill its outputs, stay within them, and leave its inputs alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.core import Op, SelectedRows
from shardwise.core.autograd._tape import regrouped
from shardwise.core.dispatch.local_plan import boxes_by_name
from shardwise.core.dispatch.upcast import adapted
from shardwise.core.opdef.kernel import select
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.sparse import LocalRows
from shardwise.dist.devices import CPU, cuda, to_device
from shardwise.dist.layout.tiling import Array, Box, Shape
from shardwise.testing._case import Case, Fault, require_close, show, under

_MARGIN = 512  # bytes on either side of each array, so that a small overrun is seen and not suffered
_POISONS = (0xFF, 0x55)


class KernelCall:
    """A case, as the op's infer-meta sees it and as its kernel would be called."""

    def __init__(self, op: Op, case: Case) -> None:
        self.op, self.case = op, case
        operands = [x._as_operand() if isinstance(x, SelectedRows) else x for x in case.plain()]
        self.call = op.describe(op.schema.replace_operands(case.values, operands))
        self.key = op.kernel_key(self.call)
        self.kernel, self.rule = select(op.kernels, self.key), op.rule_for(self.call)
        self.inputs = [
            operand if isinstance(operand, LocalRows) else np.asarray(operand, spec.dtype)
            for operand, (_, spec) in zip(case.operands, self.call.operands, strict=True)
        ]
        self.names = [name for name, _ in self.call.operands + self.call.outputs]
        # The updated operands and then the outputs, as positions in `names`.
        self.results = [i for i, name in enumerate(self.names) if i >= len(self.inputs) or name in self.call.updated]

    @property
    def whole_boxes(self) -> list[Box]:
        return [Box.whole(shape) for shape in self.call.shapes]

    def whole(self) -> list[Array]:
        """The results on unsplit arrays."""
        boxes = self.whole_boxes
        with under("on whole arrays"):
            results = self.run(self.inputs, boxes, twice=True)
        if self.kernel.strided:
            with under("on inputs that are not contiguous, which it accepts with strided=True"):
                for index, found, expected in zip(
                    self.results, self.run_once(self.inputs, boxes, 0, True), results, strict=True
                ):
                    require_close("its kernel depends on strides", self.names[index], found, expected)
        return results

    def run(self, inputs: Sequence[Any], boxes: Sequence[Box], twice: bool = False) -> list[Array]:
        """What is left unwritten, or read before it is written, shows up as a difference between two poisons."""
        results = self.run_once(inputs, boxes, _POISONS[0], False)
        if twice or any(_POISONS[0] in result.tobytes()[:: result.itemsize] for result in results):
            again = self.run_once(inputs, boxes, _POISONS[1], False)
            for index, first, second in zip(self.results, results, again, strict=True):
                if first.tobytes() != second.tobytes():
                    raise Fault(
                        "its kernel leaves an output unwritten, or reads it before writing",
                        f"{self.names[index]} is {show(first)} in one run, and {show(second)} in the next",
                    )
        return results

    def run_once(self, inputs: Sequence[Any], boxes: Sequence[Box], poison: int, strided: bool) -> list[Array]:
        schema, call, memory = self.op.schema, self.call, _Memory(poison, self.call.device)
        given = [
            memory.copy(x, name, strided and name not in call.updated)
            for x, name in zip(inputs, self.names, strict=False)
        ]
        wanted = [(name, meta, box.shape) for (name, meta), box in zip(call.outputs, boxes[len(inputs) :], strict=True)]
        arguments = schema.replace_operands(self.case.values, given)
        if not self.kernel.returns:
            outputs = [memory.empty(shape, meta.dtype, name) for name, meta, shape in wanted]
            arguments += regrouped(outputs, call.lengths)
        if self.kernel.wants_boxes:
            arguments.append(boxes_by_name(self.names, boxes, schema.lists))
        returned = adapted(self.kernel, call).function(*arguments)
        memory.read_back()
        given = [memory.on_host(x) for x in given]
        for name, before, after in zip(self.names, inputs, given, strict=False):
            if name not in call.updated and _bytes(before) != _bytes(after):
                raise Fault("its kernel modifies an input", f"{name} was {show(before)}", f"and is now {show(after)}")
        if self.kernel.returns:
            outputs = [array for _, array in schema.spread(returned)[0]]
            _require_as_inferred(outputs, wanted, call.device)
        return [memory.on_host((given + outputs)[index]) for index in self.results]


def _require_as_inferred(outputs: list[Any], wanted: list[Any], device: str) -> None:
    kind = np.ndarray if device == CPU else cuda().ndarray
    if len(outputs) != len(wanted):
        raise Fault("its kernel disagrees with infer-meta", f"it returns {len(outputs)} arrays, not {len(wanted)}")
    for array, (name, meta, shape) in zip(outputs, wanted, strict=True):
        known = [None if dim in meta._unknown_dims else length for dim, length in enumerate(shape)]
        found = isinstance(array, kind) and [None if d in meta._unknown_dims else n for d, n in enumerate(array.shape)]
        if found != known or array.dtype != meta.dtype:
            got = f"{array.dtype}{list(array.shape)}" if isinstance(array, kind) else type(array).__name__
            raise Fault("its kernel disagrees with infer-meta", f"{name} is {got}, not {meta.dtype}{known}")


class _Memory:
    """Arrays that each lie in a block of poison. A block goes to the device and comes back in one copy."""

    def __init__(self, poison: int, device: str) -> None:
        self._poison, self._device = poison, device
        self._blocks: list[tuple[str, Array, Callable[[Array], Array], Array]] = []
        self._read: dict[int, Array] = {}  # by the id of the array on the device

    def empty(self, shape: Shape, dtype: DType, name: str, strided: bool = False, source: Array | None = None) -> Array:
        view = functools.partial(_within_margins, shape, dtype, strided)
        block = np.full((1 + strided) * math.prod(shape) * dtype.itemsize + 2 * _MARGIN, self._poison, np.uint8)
        if source is not None:
            view(block)[...] = source
        block = to_device(block, self._device)
        self._blocks.append((name, block, view, array := view(block)))
        return array

    def copy(self, source: Any, name: str, strided: bool) -> Any:
        if isinstance(source, LocalRows):
            return LocalRows(self.copy(source.rows, name, False), self.copy(source.value, name, False), source.height)
        return self.empty(source.shape, source.dtype, name, strided, source)

    def read_back(self) -> None:
        """Raises if a margin has been written to."""
        intact = bytes([self._poison]) * _MARGIN
        for name, block, view, array in self._blocks:
            on_host = to_device(block, CPU)
            if on_host[:_MARGIN].tobytes() != intact or on_host[-_MARGIN:].tobytes() != intact:
                raise Fault("its kernel writes out of bounds", f"it wrote just outside {name}; is infer-meta right?")
            self._read[id(array)] = array if on_host is block else view(on_host)

    def on_host(self, operand: Any) -> Any:
        """One of these arrays as it was read back, or a copy of any other."""
        if isinstance(operand, LocalRows):
            return LocalRows(self.on_host(operand.rows), self.on_host(operand.value), operand.height)
        return self._read[id(operand)] if id(operand) in self._read else to_device(operand, CPU)


def _within_margins(shape: Shape, dtype: DType, strided: bool, block: Array) -> Array:
    elements = block[_MARGIN:-_MARGIN].view(dtype)
    return elements.reshape(*shape[::-1], 2)[..., 0].T if strided else elements.reshape(shape)


def _bytes(operand: Any) -> bytes:
    return operand.rows.tobytes() + operand.value.tobytes() if isinstance(operand, LocalRows) else operand.tobytes()
