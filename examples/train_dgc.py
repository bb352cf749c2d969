"""Train one data-parallel language model twice: with dense momentum, and with Deep Gradient Compression.

    mpiexec -n 2 python examples/train_dgc.py --data FILE --plot dgc.png

The plot shows each run's validation loss against the bytes of gradients that a rank has sent. Both runs see the same
batches. Unlike every other result in Shardwise, DGC's depends on the number of ranks.
"""

import math
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import shardwise as sw
from shardwise import nn, optim, scripting
from shardwise.nn import functional as F

Windows = NDArray[np.uint8]  # [samples, CONTEXT + 1]

VOCABULARY, CONTEXT, WIDTH, HIDDEN, BATCH = 256, 8, 64, 512, 256
PEAK_RATE, MOMENTUM, CLIP_NORM = 0.2, 0.9, 1.0
RAMP = [0.75, 0.9375, 0.984375, 0.996]  # the paper's, which leads up to --sparsity
EVALUATIONS, VALIDATION_SAMPLES = 20, 16384


class Point(NamedTuple):
    step: int
    bytes_sent: int
    val_loss: float


class Run(NamedTuple):
    curve: list[Point]
    last_step: dict[str, int]  # bytes by kind of collective


class LanguageModel(nn.Module):
    """Maps the last few bytes to the logits of the next."""

    def __init__(self) -> None:
        self.token = nn.Embedding(VOCABULARY, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(CONTEXT * WIDTH, HIDDEN),
            nn.GELU(),
            nn.Linear(HIDDEN, HIDDEN),
            nn.GELU(),
            nn.Linear(HIDDEN, VOCABULARY),
        )

    def forward(self, ids: sw.Tensor) -> sw.Tensor:
        return self.mlp(self.token(ids).reshape(len(ids), CONTEXT * WIDTH))


def loss_of(model: LanguageModel, windows: Windows, mesh: sw.ProcessMesh) -> sw.Tensor:
    ids, targets = (sw.shard_tensor(part, mesh, [sw.Shard(0)]) for part in (windows[:, :-1], windows[:, -1]))
    return F.cross_entropy(model(ids), targets)


def make_optimizer(model: LanguageModel, steps: int, sparsity: float | None) -> optim.DGCMomentum:
    """With no sparsity, compression never begins, which leaves plain momentum with the same clipping."""
    shares = [share for share in RAMP if share < (sparsity or 1)] + [sparsity or 1]
    return optim.DGCMomentum(
        model.parameters(),
        PEAK_RATE,
        MOMENTUM,
        rampup_begin_step=0 if sparsity else steps,
        rampup_step=max(steps // 10, 1),
        sparsity=shares,
        clip_norm=CLIP_NORM,
    )


def train(data: Path | None, steps: int, seed: int, sparsity: float | None) -> Run:
    corpus = scripting.Corpus(data, CONTEXT, seed)
    held_out = np.lib.stride_tricks.sliding_window_view(corpus.validation, CONTEXT + 1)
    validation = held_out[:: math.ceil(len(held_out) / VALIDATION_SAMPLES)]
    sw.manual_seed(seed)
    mesh = sw.init_mesh(dp=-1)
    model = sw.shard_layer(LanguageModel(), mesh)
    optimizer = make_optimizer(model, steps, sparsity)
    schedule = optim.CosineSchedule(optimizer, steps, warmup_steps=steps // 20)
    curve, sent = [], 0
    for step in scripting.Progress(range(1, steps + 1), "dgc" if sparsity else "dense"):
        loss_of(model, corpus.random_batch(BATCH), mesh).backward()
        with sw.trace() as trace:
            optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        sent += sum(collective.nbytes for collective in trace.collectives)
        if step * EVALUATIONS % steps < EVALUATIONS:
            with sw.no_grad():
                curve.append(Point(step, sent, loss_of(model, validation, mesh).item()))
    kinds = ("all_reduce", "all_gather")
    return Run(curve, {kind: sum(c.nbytes for c in trace.collectives if c.kind == kind) for kind in kinds})


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure  # only here, since it is slow to import and one rank draws

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, parallel = figure.subplots(), sw.get_world_size() > 1
    for name, run in runs.items():
        spent = [point.bytes_sent / 1e6 if parallel else point.step for point in run.curve]
        axes.plot(spent, [point.val_loss for point in run.curve], marker=".", label=name)
    axes.set(xscale="log", ylabel="validation loss (nats a byte)", title=f"{sw.get_world_size()} rank(s)")
    axes.set_xlabel("gradients sent by one rank (MB)" if parallel else "steps (one rank sends nothing)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def report(dense: Run, dgc: Run) -> None:
    for name, run in (("dense", dense), ("dgc", dgc)):
        _, sent, val_loss = run.curve[-1]
        print(
            f"{name:<6}val_loss {val_loss:.4f}, {sent:,} bytes sent, {sum(run.last_step.values()):,} in the last step"
        )
    print(f"DGC's loss is {dgc.curve[-1].val_loss / dense.curve[-1].val_loss - 1:+.1%} from the dense one")
    if dgc.last_step["all_gather"]:  # both runs all-reduce the small parameters
        ratio = (dense.last_step["all_reduce"] - dgc.last_step["all_reduce"]) / dgc.last_step["all_gather"]
        print(f"in the last step, the compressed parameters took {ratio:.0f}x fewer bytes")


def parse_arguments() -> Namespace:
    parser = scripting.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="any text (default: Python's language reference)")
    add("--steps", type=int, default=3000, help="of each run")
    add("--sparsity", type=float, default=0.999, help="the share held back")
    add("--seed", type=int, default=0, help="for weights and batches")
    add("--plot", type=Path, default=Path("dgc.png"), metavar="FILE", help="PNG, SVG or PDF")
    add("--log", type=Path, metavar="FILE", help="JSON lines: the plot's points")
    args = parser.parse_args()
    if args.steps < 1 or args.seed < 0 or not 0 < args.sparsity <= 1:
        scripting.fail("--steps must be positive, --seed not negative, and --sparsity above 0 and at most 1")
    scripting.check_output("--log", args.log, keep=[args.data])
    scripting.check_output("--plot", args.plot, keep=[args.data, args.log], suffixes=(".png", ".svg", ".pdf"))
    return args


def main() -> None:
    args = parse_arguments()
    runs = {
        "dense": train(args.data, args.steps, args.seed, sparsity=None),
        "dgc": train(args.data, args.steps, args.seed, args.sparsity),
    }
    if sw.get_rank() == 0:
        report(**runs)
        plot(runs, args.plot)
    with scripting.JsonLog(args.log) as log:
        for name, run in runs.items():
            for point in run.curve:
                log.write(run=name, **point._asdict())


if __name__ == "__main__":
    main()
