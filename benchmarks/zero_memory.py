"""A rank's peak memory under each ZeRO stage, beside one process's.

    python benchmarks/zero_memory.py --ranks 4

It is the growth of the peak resident set, from just before the model is built until after its third AdamW step. The
batch is tiny, so nearly all of that is parameters, gradients, optimizer state and communication buffers.
"""

import argparse
import json

from measure import output_of, peak_mib

WIDTH, HIDDEN, BLOCKS, BATCH, STEPS = 1024, 2048, 12, 8, 3


def as_rank(stage: int) -> None:
    import shardwise as sw  # only here, since importing it starts MPI
    from shardwise import nn, optim

    mesh = sw.init_mesh(dp=-1)

    def train(width: int, hidden: int) -> float:
        blocks = [nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(BLOCKS)]
        model = sw.shard_layer(nn.ModuleList(blocks), mesh)
        optimizer = optim.AdamW(model.parameters(), lr=1e-4)
        if stage:
            sw.shard_optimizer(optimizer, (sw.ShardingStage1, sw.ShardingStage2, sw.ShardingStage3)[stage - 1]("dp"))
        for _ in range(STEPS):
            x = sw.randn((BATCH, width), mesh=mesh, placements=[sw.Shard(0)])
            for block in model:
                x = x + block(x)
            loss = x.square().mean()
            loss.backward()
            optim.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    train(8, 8)  # loads the kernels, whose memory is no part of this
    before = peak_mib()
    loss = train(WIDTH, HIDDEN)
    growth = sw.dtensor_from_local(sw.tensor([peak_mib() - before]), mesh, [sw.Shard(0)]).max().item()
    if sw.get_rank() == 0:
        print(json.dumps({"mib": growth, "loss": loss}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--stage", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage is not None:
        return as_rank(arguments.stage)
    # The first run may compile kernels, which would leave a peak that hides part of the growth.
    *_, alone = (output_of([__file__, "--stage", "0"], 1) for _ in range(2))
    print(f"{'one process':<22}{alone['mib']:7.0f} MiB          loss {alone['loss']:.5f}")
    for stage in range(4):
        found = output_of([__file__, "--stage", str(stage)], arguments.ranks)
        label = f"{arguments.ranks} ranks, {f'stage {stage}' if stage else 'no ZeRO'}"
        share = found["mib"] / alone["mib"]
        print(f"{label:<22}{found['mib']:7.0f} MiB {share:6.0%}   loss {found['loss']:.5f}", flush=True)


if __name__ == "__main__":
    main()
