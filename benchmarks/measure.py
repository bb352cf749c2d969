"""What all contenders share: the workloads' sizes, the way of timing, and the command line."""

import argparse
import functools
import gc
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

RANKS = 2
ROUNDS = 9
TIMEOUT_SECONDS = 900
VOCABULARY, EXPERTS, TOP_K = 256, 8, 2
MOE_SIZES = {
    "small": {"width": 128, "heads": 4, "hidden": 256, "layers": 2, "context": 64, "batch": 16},
    "medium": {"width": 256, "heads": 4, "hidden": 512, "layers": 4, "context": 128, "batch": 16},
}
MOE_STEPS_PER_ROUND = {"small": 5, "medium": 1}
TP_WIDTH, TP_HIDDEN, TP_BATCH, TP_BLOCKS = 256, 1024, 32, 4
MOVES = ("s_to_r", "p_to_r", "p_to_s", "s0_to_s1")
RESHARD_CALLS = {32: 100, 512: 20, 2048: 3}  # by the side of the square tensor
MODEL, MODEL_VOCABULARY = "ibm-granite/granite-3.1-1b-a400m-instruct", 49155
LORA_RANK, LORA_BATCH, LORA_FLOPS_PER_TOKEN = 16, (4, 256), 1.75e9
PROMPT_TOKENS = NEW_TOKENS = 32

Figures = dict[str, float]


def median_seconds(
    work: Callable[[], object],
    calls: int,
    before: Callable[[], object] = lambda: None,
    after: Callable[[object], object] = lambda result: None,
) -> float:
    """The time of one call: the median over the rounds, after a warm-up. `after` waits for asynchronous work."""
    times = []
    for count in [max(3, calls // 10)] + [calls] * ROUNDS:
        before()
        start = time.perf_counter()
        for _ in range(count):
            result = work()
        after(result)
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[1:])


def in_turns(steps: dict[str, Callable[[], object]], before: Callable[[], object], rounds: int = ROUNDS) -> Figures:
    """The median milliseconds of each. They take turns, so that a slow minute of the machine falls on all."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            before()
            times[name].append(timeit.timeit(step, gc.enable, number=1))
    return {name: 1e3 * statistics.median(own[2:]) for name, own in times.items()}


def per_token(work: Callable[[], object], tokens: int) -> Figures:
    """For work that takes seconds: the median of three calls, after one to warm up."""
    times = timeit.repeat(work, setup=gc.enable, number=1, repeat=4)
    return {"token_ms": 1e3 * statistics.median(times[1:]) / tokens}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def matmul_flops(
    width: int, hidden: int, layers: int, context: int, batch: int, experts: int = EXPERTS, **_: int
) -> int:
    """Of a step of `moe`: 2 for each product forward, and 4 backward. The causal mask is taken to save nothing."""
    layer = width * (4 * width + 2 * context + experts + 2 * TOP_K * hidden)
    return 6 * batch * context * (layers * layer + width * VOCABULARY)


def weight_count(width: int, hidden: int, layers: int, context: int, experts: int = EXPERTS, **_: int) -> int:
    """In the matrices of `moe`."""
    return width * (layers * (4 * width + experts * (1 + 2 * hidden)) + 2 * VOCABULARY + context)


def chosen(*workloads: Callable[..., Figures]) -> Callable[..., Figures]:
    """The one that the command line names, with any settings that follow. `moe` takes its size first."""
    by_name = {work.__name__: work for work in workloads}
    if moe := by_name.pop("moe", None):
        by_name |= {f"moe_{size}": functools.partial(moe, size) for size in MOE_SIZES}
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=by_name)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    return functools.partial(by_name[arguments.workload], *arguments.settings)


def emit(figures: Figures) -> None:
    print(json.dumps(figures), flush=True)


def launching(arguments: list[str], ranks: int | None) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run Python, under mpiexec unless `ranks` is None."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    launcher = [] if ranks is None else [shutil.which("mpiexec", path=path) or "mpiexec", "-n", str(ranks)]
    return [*launcher, sys.executable, *arguments], os.environ | {"PATH": path, "MPIEXEC_TIMEOUT": str(TIMEOUT_SECONDS)}


def output_of(arguments: list[str], ranks: int | None, **variables: str) -> Figures:
    """What a Python script emits."""
    command, environment = launching(arguments, ranks)
    environment |= variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS + 10)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])
