"""Where the time of a step goes, as the mean over steps and ranks.

python benchmarks/breakdown.py
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import measure

STEPS = {"tp_mlp": 500, "moe_small": 100, "moe_medium": 10}
PARTS = {  # by the first that an op's name contains
    "matrix products": ("linear", "matmul", "outer_sum"),
    "attention": ("attention",),
    "AdamW": ("adam",),
    "GELU": ("gelu",),
    "other kernels": ("",),
}
MOVING, WAITING, REST = "moving data", "handshake and waiting", "engine, routing, Python"


def as_rank(workload: str) -> None:
    import run_shardwise  # only here, since importing it starts MPI

    from shardwise.core.opdef.registry import registry
    from shardwise.dist.comm.collectives import all_gather_json
    from shardwise.dist.runtime.world import current_transport

    seconds: Counter[str] = Counter()

    def timed(work: Callable[..., Any], part: str) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start, result = time.perf_counter(), work(*arguments)
            seconds[part] += time.perf_counter() - start
            return result

        return run

    registry.load()
    for op in registry.table.values():
        part = next(part for part, words in PARTS.items() if any(word in op.name for word in words))
        for key, kernel in getattr(op, "kernels", {}).items():
            op.kernels[key] = kernel._replace(function=timed(kernel.function, part))
    transport = current_transport.get()
    shake_hands, carrier = timed(transport.guard.shake_hands, WAITING), transport.among(tuple(range(transport.size)))
    transport.guard.shake_hands = lambda handshake, **_: shake_hands(handshake)  # to time the wait apart
    transport.guard.repeatable = lambda group: None
    for name in ("all_reduce", "all_gather", "all_to_all"):
        setattr(carrier, name, timed(getattr(carrier, name), MOVING))

    step = run_shardwise.tp_mlp_step() if workload == "tp_mlp" else run_shardwise.moe_step(workload.split("_")[1])
    for count in (3, STEPS[workload]):
        seconds.clear()
        start = time.perf_counter()
        for _ in range(count):
            step()
    seconds[REST] = time.perf_counter() - start - seconds.total()
    total = sum(map(Counter, all_gather_json(seconds, "of times")), Counter())
    if transport.rank == 0:
        measure.emit({part: 1e3 * spent / count / transport.size for part, spent in total.items()})


def main() -> None:
    columns = [Counter(measure.output_of([__file__, workload], measure.RANKS)) for workload in STEPS]
    print(f"\n{'ms a step':<26}" + "".join(f"{workload:>16}" for workload in STEPS))
    for part in (*PARTS, MOVING, WAITING, REST):
        print(f"{part:<26}" + "".join(f"{ms[part]:>11.1f}{ms[part] / ms.total():>5.0%}" for ms in columns))
    print(f"{'all':<26}" + "".join(f"{ms.total():>11.1f}{'':5}" for ms in columns).rstrip())


if __name__ == "__main__":
    as_rank(sys.argv[1]) if sys.argv[1:] else main()
