"""The job that measures a `Machine`. On one or two ranks, `main` prints the speeds as JSON."""

import json
import operator
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shardwise import nn, optim
from shardwise._estimate.dry_run import dry_run
from shardwise._estimate.machine import COPY_PASSES, Machine, Work
from shardwise._functions.creation import ones
from shardwise._functions.placing import reshard
from shardwise.dist.comm.collectives import barrier
from shardwise.dist.layout.placements import Partial, Replicate
from shardwise.dist.runtime.world import current_transport, get_rank, get_world_size, init_mesh

_ROUNDS = 9
_SMALL_SUMS, _LARGE_SUM = 50, 2**22  # calls, and elements
# Rows, width and depth of four MLPs, whose steps are bound by the four parts of `Work` in turn.
_MODELS = (256, 48, 12), (8, 512, 2), (16384, 32, 2), (1024, 256, 2)


def measure() -> dict[str, float]:
    """All ranks work at once, as they do in a job."""
    return speeds_from(_median_seconds(workloads()))


def workloads() -> list[Callable[[], object]]:
    sums = [_sums(1, _SMALL_SUMS), _sums(_LARGE_SUM, 1)] if get_world_size() > 1 else []
    return [*(_training_step(*sizes) for sizes in _MODELS), *sums]


def speeds_from(times: list[float]) -> dict[str, float]:
    """From the seconds of the `workloads`."""
    speeds = _fitted(times[: len(_MODELS)])
    if get_world_size() > 1:
        kind, nbytes = "local_" * (len(current_transport.get().neighbours) > 1), 4 * _LARGE_SUM
        latency, large = times[-2] / _SMALL_SUMS, times[-1]
        sending = max(large - latency - Machine(**speeds).seconds(Work(streamed_bytes=COPY_PASSES * nbytes)), large / 4)
        speeds |= {f"{kind}latency": latency * 1e6, f"{kind}bandwidth": nbytes / sending / 1e9}
    return {name: float(f"{speed:.3g}") for name, speed in speeds.items()}


def _training_step(rows: int, width: int, depth: int) -> Callable[[], object]:
    blocks = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        for _ in range(depth)
    )
    optimizer, start = optim.AdamW(blocks.parameters()), ones((rows, width)).cumsum(1)

    def step() -> None:
        x = start
        for block in blocks:
            x = x + block(x)
        x.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _sums(length: int, calls: int) -> Callable[[], object]:
    mesh = init_mesh(x=-1)
    term = ones(length, mesh=mesh, placements=[Partial()])
    return lambda: [reshard(term, mesh, [Replicate()]) for _ in range(calls)]


def _median_seconds(works: list[Callable[[], object]]) -> list[float]:
    """They take turns, since a machine's speed drifts. Each runs twice, for the caches to be as in training."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(_ROUNDS):
        for work, own in zip(works, times, strict=True):
            work()
            barrier()
            start = time.perf_counter()
            work()
            barrier()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def _fitted(times: list[float]) -> dict[str, Any]:
    """The speeds with which a dry run predicts these times. Each model decides one of them, given the others."""

    def train(sizes: tuple[int, int, int]) -> None:
        step = _training_step(*sizes)
        step()
        step()

    amounts, costs = [dry_run(partial(train, sizes), 1, 0, Machine()).work for sizes in _MODELS], [0.0] * len(_MODELS)
    for _ in range(50):
        for own, (amount, seconds) in enumerate(zip(amounts, times, strict=True)):
            others = sum(map(operator.mul, amount, costs)) - amount[own] * costs[own]
            costs[own] = max(seconds - others, seconds / 10) / amount[own]
    call, streamed, elementwise, flop = costs
    return {
        "tflops": 1e-12 / flop,
        "memory_speed": 1e-9 / streamed,
        "elementwise_speed": 1e-9 / elementwise,
        "op_overhead": 1e6 * call,
    }


def main() -> None:
    measured = measure()
    if get_rank() == 0:
        print(json.dumps(measured))
