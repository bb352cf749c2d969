"""How much of a step's communication is hidden on a slow link: `python benchmarks/overlap.py [MBIT/S]`.

Two ranks in network namespaces train 8 residual MLPs of 256 by 1024, on 1,024 rows each. See `network.py`.
"""

import sys
from collections.abc import Callable

import measure
import network

BLOCKS, WIDTH, HIDDEN, ROWS = 8, 256, 1024, 1024


def as_rank() -> None:
    import shardwise as sw  # only here, since importing it starts MPI
    from shardwise import nn, optim
    from shardwise.dist.runtime.world import current_transport

    mesh, transport = sw.init_mesh(dp=-1), current_transport.get()
    x = sw.randn((ROWS * mesh.size, WIDTH), mesh=mesh, placements=[sw.Shard(0)])

    def step_of(stage: int, overlaps: bool, sends: bool = True) -> Callable[[], None]:
        blocks = [nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH)) for _ in range(BLOCKS)]
        optimizer = optim.AdamW(sw.shard_layer(nn.ModuleList(blocks), mesh).parameters())
        sw.shard_optimizer(optimizer, getattr(sw, f"ShardingStage{stage}")("dp") if stage else None)

        def step() -> None:
            transport.overlaps, h = overlaps, x
            for block in blocks:
                h = h + block(h)
            h.square().mean().backward()
            if not sends:
                for parameter in (parameter for block in blocks for parameter in block.parameters()):
                    parameter.grad = parameter.detach()
            optimizer.step()
            optimizer.zero_grad()

        return step

    steps = {"computing alone": step_of(0, False, sends=False), "no overlap": step_of(0, False)}
    steps |= {f"ZeRO stage {stage}": step_of(stage, True) for stage in range(4)}
    figures = measure.in_turns(steps, sw.barrier)
    if sw.get_rank() == 0:
        measure.emit(figures)


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        as_rank()
    else:
        times = network.output_across([__file__, "rank"], int(sys.argv[1]) if sys.argv[1:] else 1000)
        for name, time in times.items():
            print(f"{name:<18}{time:>7.0f} ms{time / times['ZeRO stage 0']:>7.2f}x")
        hidden = (times["no overlap"] - times["ZeRO stage 0"]) / (times["no overlap"] - times["computing alone"])
        print(f"overlap hides {hidden:.0%} of data parallelism's communication")
