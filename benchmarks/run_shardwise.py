"""Shardwise's side of the workloads, in plain user code with default settings. Run it under mpiexec."""

import sys
from collections.abc import Callable
from pathlib import Path

import measure
import numpy as np
from measure import Figures, median_seconds

import shardwise as sw
from shardwise import nn, optim
from shardwise.nn import functional as F

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_moe

mesh = sw.init_mesh(ep=-1)


def dispatch() -> Figures:
    a, b = (sw.randn((8, 8), mesh=mesh, placements=[sw.Shard(0)]) for _ in range(2))
    w = sw.randn((8, 8), mesh=mesh)
    leaf = a.detach().requires_grad_()
    cases = {"add_us": lambda: a + b, "add_recorded_us": lambda: leaf + b, "matmul_us": lambda: a @ w}
    return {name: 1e6 * median_seconds(work, 2000, sw.barrier) for name, work in cases.items()}


def reshard() -> Figures:
    moves = {
        "s_to_r": (sw.Shard(0), sw.Replicate()),
        "p_to_r": (sw.Partial(), sw.Replicate()),
        "p_to_s": (sw.Partial(), sw.Shard(0)),
        "s0_to_s1": (sw.Shard(0), sw.Shard(1)),
    }
    figures = {}
    for side, calls in measure.RESHARD_CALLS.items():
        for name, (source, target) in moves.items():
            x = sw.randn((side, side), mesh=mesh, placements=[source])
            seconds = median_seconds(lambda x=x, target=target: sw.reshard(x, mesh, [target]), calls, sw.barrier)
            figures[f"{name}_{side}_us"] = 1e6 * seconds
    return figures


def formula() -> Figures:
    """A GELU that is written out in ten ops, forward and backward, on 4 MiB for each rank."""
    x = sw.randn((2048, 1024), mesh=mesh, placements=[sw.Shard(0)]).requires_grad_()

    def step() -> None:
        (0.5 * x * (1 + (0.79788 * (x + 0.044715 * x * x * x)).tanh())).sum().backward()
        x.grad = None

    steps = {"step_ms": sw.compile(step), "plain_ms": step}
    return {name: 1e3 * median_seconds(work, 3, sw.barrier) for name, work in steps.items()}


def tp_mlp() -> Figures:
    return {"step_ms": 1e3 * median_seconds(tp_mlp_step(), 10, sw.barrier)}


def tp_mlp_step() -> Callable[[], None]:
    def weight(shape: tuple[int, int], dim: int) -> nn.Parameter:
        return nn.Parameter(0.02 * sw.randn(shape, mesh=mesh, placements=[sw.Shard(dim)]))

    width, hidden = measure.TP_WIDTH, measure.TP_HIDDEN
    blocks = [(weight((width, hidden), 1), weight((hidden, width), 0)) for _ in range(measure.TP_BLOCKS)]
    optimizer = optim.AdamW([w for block in blocks for w in block], lr=1e-3)
    x = sw.randn((measure.TP_BATCH, width), mesh=mesh)

    @sw.compile
    def step() -> None:
        h = x
        for up, down in blocks:
            h = h + F.gelu(h @ up, approximate="tanh") @ down
        (h * h).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def moe(size: str) -> Figures:
    seconds = median_seconds(moe_step(size), measure.MOE_STEPS_PER_ROUND[size], sw.barrier)
    peaks = sw.dtensor_from_local(sw.tensor([measure.peak_mib()]), mesh, [sw.Shard(0)])
    return {"step_ms": 1e3 * seconds, "peak_mib": max(peaks.tolist())}


def autocast() -> Figures:
    steps = {"step_ms": moe_step("medium", is_cast=True), "float32_ms": moe_step("medium")}
    return {name: 1e3 * median_seconds(step, 1, sw.barrier) for name, step in steps.items()}


def moe_step(
    size: str, device: str = "cpu", experts: int = measure.EXPERTS, is_cast: bool = False, **changes: int
) -> Callable[[], None]:
    """The example's own model and loss."""
    shape, train_moe.EXPERTS = train_moe.Size(**measure.MOE_SIZES[size] | changes), experts
    model = train_moe.build(shape, mesh).to(device)
    optimizer = optim.AdamW(model.parameters(), lr=1e-3)
    rng = np.random.default_rng(0)

    @sw.compile
    def step() -> None:
        windows = rng.integers(measure.VOCABULARY, size=(shape.batch, shape.context + 1), dtype=np.uint8)
        ids, targets = train_moe.place(windows, mesh, device)
        with sw.autocast(enabled=is_cast):
            loss = train_moe.training_loss(*model(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


if __name__ == "__main__":
    figures = measure.chosen(dispatch, reshard, tp_mlp, moe, autocast, formula)()
    if sw.get_rank() == 0:
        measure.emit(figures)
