"""What the guard costs in a step of `moe small`.

    python benchmarks/guard.py

The difference between whole steps is smaller than their noise, so the guard's own work is timed instead. The ranks
pass a barrier first, since waiting for the slower one is a cost that the collective would have without the guard too.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import measure
import run_shardwise

import shardwise as sw
from shardwise import _agreement
from shardwise.dist.world import current_transport


def measured() -> measure.Figures:
    transport, totals = current_transport.get(), {"seconds": 0.0, "meetings": 0}

    def timed(work: Callable[..., Any], meets: bool) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            if meets:
                transport.barrier(arguments[0].group)
            start, result = time.perf_counter(), work(*arguments)
            totals["seconds"] += time.perf_counter() - start
            totals["meetings"] += meets
            return result

        return run

    step = run_shardwise.moe_step("small")
    step_seconds = measure.median_seconds(step, 10, sw.barrier)
    transport.meet = timed(transport.meet, meets=True)
    _agreement.fingerprint = timed(_agreement.fingerprint, meets=False)
    for _ in range(steps := 100):
        step()
    return {
        "step_ms": 1e3 * step_seconds,
        "guard_ms": 1e3 * totals["seconds"] / steps,
        "meetings": totals["meetings"] / steps,
    }


if __name__ == "__main__":
    if sw.get_world_size() == 1:
        step, guard, meetings = measure.output_of(sys.argv[:1], measure.RANKS).values()
        print(f"{meetings:.0f} meetings take {guard:.2f} ms of a {step:.1f} ms step: {guard / step:.1%}")
    elif (figures := measured()) and sw.get_rank() == 0:
        measure.emit(figures)
