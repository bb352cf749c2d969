"""Train one data-parallel language model twice: with dense momentum, and with Deep Gradient Compression.

    mpiexec -n 2 python examples/train_dgc.py --data FILE --plot dgc.png

The plot shows each run's validation loss against the bytes of gradients that a rank has sent. Both runs see the same
batches. Unlike every other result in Shardwise, DGC's depends on the number of ranks.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, NoReturn

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from tqdm import tqdm

import shardwise as sw
from shardwise import nn, optim
from shardwise.nn import functional as F

Windows = NDArray[np.uint8]  # [samples, CONTEXT + 1]

VOCABULARY, CONTEXT, WIDTH, HIDDEN, BATCH = 256, 8, 64, 512, 256
PEAK_RATE, MOMENTUM, CLIP_NORM = 0.2, 0.9, 1.0
RAMP = [0.75, 0.9375, 0.984375, 0.996]  # the paper's, which leads up to --sparsity
EVALUATIONS, VALIDATION_SAMPLES = 20, 16384

SPEAKS = sw.get_rank() == 0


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


def train(training: Windows, validation: Windows, steps: int, seed: int, sparsity: float | None) -> Run:
    sw.manual_seed(seed)
    mesh, rng = sw.init_mesh(dp=-1), np.random.default_rng(seed)
    model = sw.shard_layer(LanguageModel(), mesh)
    optimizer = make_optimizer(model, steps, sparsity)
    schedule = optim.CosineSchedule(optimizer, steps, warmup_steps=steps // 20)
    curve, sent = [], 0
    for step in tqdm(range(1, steps + 1), "dgc" if sparsity else "dense", mininterval=0.5, disable=not SPEAKS):
        loss_of(model, training[rng.integers(len(training), size=BATCH)], mesh).backward()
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


def fail(message: str) -> NoReturn:
    """For a fault that every rank finds for itself: all of them leave, and one says why."""
    sys.exit(f"train_dgc.py: error: {message}" if SPEAKS else 1)


def read_windows(path: Path | None) -> tuple[Windows, Windows]:
    """Those of the first 90% of the text, to train on, and an even sample of the rest, to validate on."""
    if path and path.exists() and not path.is_file():  # every rank reads it, which a pipe would not allow
        fail(f"{str(path)!r} is not a regular file")
    try:
        data = "\n".join(topics.values()).encode() if path is None else path.read_bytes()
    except OSError as error:
        fail(f"cannot read {str(path)!r}: {error.strerror}")
    if len(data) < (needed := 10 * (CONTEXT + 1)):
        fail(f"{str(path)!r} is {'too short' if data else 'empty'}: it has {len(data)} bytes, and needs {needed}")
    parts = np.split(np.frombuffer(data, np.uint8), [len(data) * 9 // 10])
    training, validation = (np.lib.stride_tricks.sliding_window_view(part, CONTEXT + 1) for part in parts)
    return training, validation[:: -(-len(validation) // VALIDATION_SAMPLES)]


def require_writable(flag: str, path: Path, data: Path | None) -> None:
    """Checked before the training, and without emptying an earlier result."""
    if data and path.exists() and path.samefile(data):
        fail(f"{flag} would overwrite the training text, {str(path)!r}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK) or not path.parent.is_dir():
        fail(f"{flag}: cannot write {str(path)!r}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FILE", help="any text (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=3000, help="of each run (default: %(default)s)")
    parser.add_argument("--sparsity", type=float, default=0.999, help="the share held back (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for weights and batches (default: %(default)s)")
    parser.add_argument("--plot", type=Path, default=Path("dgc.png"), metavar="FILE", help="(default: %(default)s)")
    parser.add_argument("--log", type=Path, metavar="FILE", help="JSON lines: the plot's points")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.seed < 0 or not 0 < arguments.sparsity <= 1:
        fail("--steps must be positive, --seed not negative, and --sparsity above 0 and at most 1")
    if arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        fail(f"--plot {str(arguments.plot)!r} must end in .png, .svg or .pdf")
    if arguments.log and arguments.log.resolve() == arguments.plot.resolve():
        fail("--log and --plot must be different files")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    windows = read_windows(arguments.data)
    for flag, path in (("--plot", arguments.plot), ("--log", arguments.log)):
        if path:
            require_writable(flag, path, arguments.data)
    runs = {
        name: train(*windows, arguments.steps, arguments.seed, sparsity)
        for name, sparsity in (("dense", None), ("dgc", arguments.sparsity))
    }
    if SPEAKS:
        report(**runs)
        plot(runs, arguments.plot)
        if arguments.log:
            lines = [json.dumps({"run": name, **point._asdict()}) for name, run in runs.items() for point in run.curve]
            arguments.log.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
