"""A rank's own time in a step of a large job: `python benchmarks/many_ranks.py [RANKS ...]`.

One rank makes a dry run, so what is timed is Shardwise's Python and the guard's headers, without kernels or messages.
Its share of the batch stays the same. The first step also plans each op and reshard.
"""

import sys
import time
from typing import Any

import shardwise as sw
from shardwise import nn, optim
from shardwise._estimate.dry_run import FakeTransport, simulate
from shardwise._estimate.machine import Machine
from shardwise.dist.guard.base import Guard
from shardwise.optim._base import after_step

WIDTH = 4096


class Headers(Guard):
    def shake_hands(self, handshake: Any, with_data: bool = False, timed: bool = False) -> int:
        return handshake.header()[1]


def seconds(ranks: int, style: str) -> tuple[float, float]:
    times = []

    def script() -> None:
        after_step.set(lambda optimizer: None)  # or the dry run would end after two steps
        ep = ranks if style.startswith("an expert for each rank") else 8 if style == "64 experts on 8 ranks" else 1
        mesh = sw.init_mesh(dp=-1, ep=ep)
        factor = 1.25 if style.endswith("capacity") else None
        layers = [
            nn.MoE(WIDTH, 8, max(ep, 64), capacity_factor=factor) if ep > 1 else nn.Linear(WIDTH, WIDTH)
            for _ in range(2)
        ]
        model = sw.shard_layer(nn.ModuleList(layers), mesh, {"*.experts.*": {"ep": sw.Shard(0)}} if ep > 1 else {})
        optimizer = optim.AdamW(model.parameters())
        if style == "ZeRO 3":
            sw.shard_optimizer(optimizer, sw.ShardingStage3("dp"))
        for _ in range(6):
            start = time.perf_counter()
            x = sw.ones((4096 * ranks, WIDTH), mesh=mesh, placements=[sw.Shard(0)] * 2)
            for layer in layers:
                x = layer(x)[0] if ep > 1 else layer(x)
            (sw.reshard(x, mesh, [sw.Shard(1)] * 2) if style == "an all-to-all" else x).sum().backward()
            optim.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - start)

    transport = FakeTransport(0, ranks, Machine())
    transport.guard = Headers()
    simulate(script, transport)
    return times[0], min(times[1:])


STYLES = (
    "data parallelism",
    "ZeRO 3",
    "an all-to-all",
    "64 experts on 8 ranks",
    "an expert for each rank",
    "an expert for each rank, with a capacity",
)

if __name__ == "__main__":
    counts = [*map(int, sys.argv[1:])] or [8, 64, 512, 4096]
    print(f"{'ms a step (and the first)':42}" + "".join(f"{ranks:>18}" for ranks in counts))
    for style in STYLES:
        seconds(16, style)  # imports, and all else that happens once in a process
        figures = (seconds(ranks, style) for ranks in counts)
        print(
            f"{style:42}" + "".join(f"{f'{1e3 * later:.1f} ({1e3 * first:.0f})':>18}" for first, later in figures),
            flush=True,
        )
