"""What the guard costs in a step of `moe small`.

    python benchmarks/guard.py

The difference between whole steps is smaller than their noise, so the guard's own work is timed instead. The ranks
pass a barrier first, since waiting for the slower one is a cost that the collective would have without the guard too.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import measure
import run_shardwise

import shardwise as sw
from shardwise.core.tensor import _tensor
from shardwise.dist.guard import lineage
from shardwise.dist.runtime.world import current_transport
from shardwise.optim import _base


def measured() -> measure.Figures:
    transport, seconds, calls, running = current_transport.get(), Counter(), Counter(), []

    def timed(work: Callable[..., Any], part: str) -> Callable[..., Any]:
        """Each part is charged its own time, without that of the parts and barriers within it."""

        def run(*arguments: Any, **_: bool) -> Any:
            entered = time.perf_counter()
            if part == "handshakes":
                transport.among(arguments[0].group).barrier(arguments[0].group)
            running.append(part)
            start, result, end = time.perf_counter(), work(*arguments), time.perf_counter()
            seconds[running.pop()] += end - start
            calls[part] += 1
            if running:
                seconds[running[-1]] -= end - entered
            return result

        return run

    transport.guard.repeatable = lambda group: None  # so that every handshake is a call that can be timed
    step = run_shardwise.moe_step("small")
    step_seconds = measure.median_seconds(step, 10, sw.barrier)
    transport.guard.shake_hands = timed(transport.guard.shake_hands, "handshakes")
    _base.agree_after_step = timed(_base.agree_after_step, "replicas")
    for module in (_tensor, lineage):
        module.fingerprint = timed(module.fingerprint, "inputs")
    for _ in range(steps := 100):
        step()
    parts = {part: 1e3 * seconds[part] / steps for part in ("handshakes", "inputs", "replicas")}
    return {"step_ms": 1e3 * step_seconds, "count": calls["handshakes"] / steps, **parts}


if __name__ == "__main__":
    if sw.get_world_size() == 1:
        step, count, handshakes, inputs, replicas = measure.output_of(sys.argv[:1], measure.RANKS).values()
        print(
            f"{count:.0f} handshakes take {handshakes:.2f} ms, hashing the inputs {inputs:.2f} and the replicas "
            f"{replicas:.2f}, of a {step:.1f} ms step: {(handshakes + inputs + replicas) / step:.1%}"
        )
    elif (figures := measured()) and sw.get_rank() == 0:
        measure.emit(figures)
