"""One rank's part of `shardwise compare`: run a script, and write down its local shards of what each op gives.

Nothing is gathered, since some ranks may run ops that others do not. The shards are put together afterwards.
"""

import json
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise._debug.scripts import run_script
from shardwise._parallel.pipeline.run import current_stage
from shardwise.core.dispatch.mode import Gradients, Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.core.tensor._tensor import Tensor, piece_of
from shardwise.core.tensor.dtypes import is_float
from shardwise.core.tree import leaves
from shardwise.dist.devices import CPU, to_device
from shardwise.dist.guard import sites
from shardwise.dist.guard.fingerprint import stable_hash
from shardwise.dist.layout.mesh import coordinate_of
from shardwise.dist.layout.tiling import Array, ways
from shardwise.dist.runtime.world import current_transport, get_rank, get_world_size

# The ops that these run for themselves depend on the layout.
_UNRECORDED = (
    "shardwise.optim",
    "shardwise.core.parallel.agreement",
    "shardwise._training.checkpoint",
    "shardwise._training.data",
)
_MASKED = -1e4
_LEAST_COST = 4096  # bytes that a value counts for, so that many small ones reach the limit too


class Entry(NamedTuple):
    """A line of a rank's index. Two runs' entries are about the same value if their keys are equal."""

    key: str  # the stack of the program's own calls, the op, how often that has been seen, and which result it is
    what: str
    source: str
    operands: str
    shape: list[int]
    dtype: str
    term: int  # which of the terms of a partial sum this is
    terms: int
    start: list[int]
    lengths: list[int]
    offset: int  # in the rank's file of values
    is_placed: bool
    scale: float  # the operands' `magnitude`, on one rank
    numbers: dict[str, float]  # the Python floats that the op was given


class Recorder(Mode):
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._left = folder, most_bytes
        self._index = (folder / f"{get_rank()}.index").open("w", buffering=1)
        self._values = (folder / f"{get_rank()}.values").open("wb")
        self._seen: Counter[str] = Counter()
        self._calls: dict[int, dict[str, Any]] = {}  # by the order of their nodes on the tape

    def call(self, op: Any, values: list[Any]) -> Any:
        callers = traceback.walk_stack(sys._getframe(1))
        frames = [(frame.f_globals.get("__name__"), frame.f_code.co_filename, line) for frame, line in callers]
        unrecorded = _UNRECORDED + ("shardwise._parallel.pipeline",) * (current_stage.get() is None)
        is_internal = any(str(module).startswith(unrecorded) for module, *_ in frames)
        if sites.backward_pass.get() is not None or (is_internal and not op.schema.updated):
            return super().call(op, values)
        stack = [(file, line) for module, file, line in frames if not sites.is_own_module[module]]
        operands, place = _tensors(values), f"{stable_hash(ascii(stack))} {current_stage.get()} {op.name}"
        shown = ", ".join(str(x._spec) for x in operands)
        result = super().call(op, values)
        self._seen[place] += 1
        floats = (piece_of(x).array for x in operands if is_float(x.dtype))
        scale = max((magnitude(to_device(array, CPU)) for array in floats if array is not None), default=0)
        numbers = {name: value for name, value in zip(op.schema.names, values, strict=True) if isinstance(value, float)}
        known = {"key": f"{place} {self._seen[place]}", "source": sites.user_line(), "operands": shown, "scale": scale}
        for position, x in enumerate(_tensors(result)):
            self._write(x, op.name, numbers=numbers, **known | {"key": f"{known['key']} {position}"})
            if getattr(x._origin, "op", None) is op:
                self._calls[x._origin.order] = known | {"scale": 0}
        return result

    def gradient(self, node: Any, compute: Callable[[], Gradients]) -> Gradients:
        gradients = compute()
        if (known := self._calls.get(node.order)) is not None:
            for parameter, term in gradients.items():
                name = node.op.schema.names[parameter]
                self._seen[place := f"{known['key']} {name}"] += 1
                for position, x in enumerate(_tensors(term)):
                    key = f"{place} {self._seen[place]} {position}"
                    self._write(x, f"the gradient for {name} of {node.op.name}", numbers={}, **known | {"key": key})
        return gradients

    def _write(self, x: Tensor, what: str, **known: Any) -> None:
        array, tiling, *_ = piece_of(x)
        layout, here = tiling.layout, coordinate_of(tiling.layout.mesh, get_rank())
        if array is None or here is None or layout.per_rank:
            return
        box, offset = tiling.box(here), self._values.tell()
        known |= {"term": tiling.term_of(get_rank()), "terms": ways(layout, layout.partial), "is_placed": x.is_dist()}
        known |= {"shape": x.shape, "start": box.start, "lengths": box.shape}
        entry = Entry(what=what, dtype=x.dtype.name, offset=offset, **known)
        self._values.write(to_device(array, CPU).tobytes())
        self._values.flush()  # the job may be aborted
        print(json.dumps(entry), file=self._index)
        self._left -= max(x.size * x.dtype.itemsize, _LEAST_COST)
        if self._left < 0:
            (self._folder / "full").touch()
            sys.exit(0)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def magnitude(array: Array) -> float:
    """The largest that is finite, leaving out what looks like a mask: a lowest value, such as -1e9, far below 0."""
    values = np.asarray(array, np.float64)
    values = values[np.isfinite(values)]
    lowest = values.min(initial=0)
    return float(np.abs(values[values > 0.99 * lowest] if lowest <= _MASKED else values).max(initial=0))


def record(folder: str, most_bytes: str, script: str, *arguments: str) -> None:
    if get_world_size() == 1:  # so that any script runs on one rank
        current_transport.get().choose_mesh = lambda sizes: dict.fromkeys(sizes, 1)
    with using(Recorder(Path(folder), int(most_bytes))):
        run_script(script, arguments)
