"""A record of the collectives that a stretch of code runs, and of what forced each."""

import json
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from shardwise._debug.tables import placed, size, table
from shardwise._training.checkpoint.phases import Phases
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tree import leaves
from shardwise.dist.comm.collectives import all_gather_json, barrier
from shardwise.dist.comm.tracing import Collective, listeners
from shardwise.dist.guard import sites
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import get_rank

_running: ContextVar[Any] = ContextVar("running", default=None)  # the op that the program called, and its arguments


class Trace:
    """This rank's collectives, in order. As text, it is a table of them by source line."""

    def __init__(self) -> None:
        self.collectives: list[Collective] = []
        self._start, self._end = time.perf_counter(), math.inf

    def __str__(self) -> str:
        alike: dict[tuple[str, ...], list[Collective]] = {}
        for entry in self.collectives:
            alike.setdefault(tuple(_labels(entry).values()), []).append(entry)
        rows = [
            (*labels, *_totals(entries)) for labels, entries in sorted(alike.items(), key=lambda row: _place(row[1][0]))
        ]
        heading = "source", "op", "collective", "axes", "from", "to", "calls", "bytes", "ms", "waiting"
        return table([heading, *rows, ("all", *[""] * 5, *_totals(self.collectives))], right=range(6, 10))

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write all ranks' collectives to one file, for Perfetto or chrome://tracing. All ranks must call it."""
        end = min(self._end, time.perf_counter())
        with setting(listeners, ()):
            barrier()
            now = time.perf_counter()  # the same moment on all ranks, whatever their clocks say
            events = [event for own in all_gather_json([*self._events(end, now)], "of timelines") for event in own]
            first = min(event["ts"] for event in events)
            text = json.dumps({"traceEvents": [event | {"ts": event["ts"] - first} for event in events]})
            Phases("save_timeline", path).run(lambda: get_rank() == 0 and Path(path).write_text(text))

    def _events(self, end: float, origin: float) -> Iterator[dict[str, Any]]:
        def span(name: str, start: float, stop: float, **details: Any) -> dict[str, Any]:
            times = {"ts": 1e6 * (start - origin), "dur": 1e6 * (stop - start)}
            return {"name": name, "ph": "X", "pid": get_rank(), "tid": 0, **times, "args": details}

        yield span("process_name", end, end) | {"ph": "M", "args": {"name": f"rank {get_rank()}"}}
        free = self._start
        for entry in self.collectives:
            yield span("computing", free, entry.start)
            free = entry.start + entry.seconds
            value = f"{entry.dtype}{list(entry.shape)}"
            yield span(entry.kind, entry.start, free, **_labels(entry), value=value, bytes=entry.nbytes)
            yield span("waiting", entry.start, entry.start + entry.waited)
        yield span("computing", free, end)


@contextmanager
def trace(*, strict: bool = False) -> Iterator[Trace]:
    """Record this rank's collectives: `with trace() as t: ...`, then `print(t)` or read `t.collectives`. Traces nest.

    If `strict`, an op that would move an operand between ranks raises instead, so that each such move has to be
    written as a `reshard`. Backward, the optimizers, and an op's own exchanges, such as that of a softmax, are free.
    """
    opened = Trace()

    def listen(entry: Collective) -> None:
        entry.op = _cause()
        if strict and _is_avoidable(entry):
            raise ValueError(
                f"it would move a {entry.dtype}{list(entry.shape)} from {entry.before}"
                f"{f' to {entry.after}' * bool(entry.after)} by an {entry.kind}, and this trace is strict; "
                f"reshard the operand first"
            )
        opened.collectives.append(entry)

    try:
        with setting(listeners, (listen, *listeners.get())), using(_NoteRunningOp()):
            yield opened
    finally:
        opened._end = time.perf_counter()


class _NoteRunningOp(Mode):
    def call(self, op: Any, values: list[Any]) -> Any:
        with setting(_running, (op, values)):
            return super().call(op, values)


def _cause() -> str:
    if (backward := sites.backward_pass.get()) is not None:
        return "backward" if backward.op is None else f"backward of {backward.op.name.lstrip('_')}"
    entered = None  # the function of Shardwise that the program called
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not sites.is_own_module[frame.f_globals.get("__name__")]:
            break
        entered = frame if frame.f_globals["__name__"] != "contextlib" else entered
    module = entered.f_globals["__name__"] if entered else ""
    if _running.get() is not None and not module.startswith("shardwise.optim"):
        return _running.get()[0].name.lstrip("_")
    # The methods of Tensor are compiled, and leave no frame.
    return (
        "a read or assign"
        if entered is None or module == "shardwise.dist.reshard.executor"
        else entered.f_code.co_qualname
    )


def _is_avoidable(entry: Collective) -> bool:
    if sites.backward_pass.get() is not None or _running.get() is None:
        return False
    op, values = _running.get()
    if not entry.implicit:  # as when `concat` changes the shard offsets
        package, _, module = op.schema.module.rpartition(".")
        return entry.kind == "all_to_all" and package == "shardwise.plugins.basic" and module != "placing"
    tensors = [x for x in leaves(values) if isinstance(x, Tensor)]
    # What an op exchanges for itself is statistics of its first operand, which are smaller than that.
    is_operand = any((x._lineage, x.shape) == (entry.lineage, entry.shape) for x in tensors)
    return not op.schema.updated and (is_operand or any(math.prod(entry.shape) >= x.size for x in tensors[:1]))


def _labels(entry: Collective) -> dict[str, str]:
    source = entry.source.removeprefix(os.getcwd() + os.sep)
    where = {"axes": " ".join(entry.axes) or "-", "from": placed(entry.before), "to": placed(entry.after)}
    return {"source": source, "op": entry.op, "collective": entry.kind, **where}


def _place(entry: Collective) -> tuple[str, int]:
    file, _, line = entry.source.rpartition(":")
    return file, int(line) if line.isdigit() else 0


def _totals(entries: list[Collective]) -> tuple[str, ...]:
    nbytes, seconds, waited = (sum(getattr(e, name) for e in entries) for name in ("nbytes", "seconds", "waited"))
    return str(len(entries)), size(nbytes), f"{1e3 * seconds:.2f}", f"{1e3 * waited:.2f}"
