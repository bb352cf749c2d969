"""What all contenders share: the workloads' sizes, the way of timing, and the command line."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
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
RESHARD_CALLS = {32: 100, 512: 20, 2048: 3}  # by the side of the square tensor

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


def parse(workloads: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=list(workloads))
    parser.add_argument("--size", choices=MOE_SIZES, default="small")
    return parser.parse_args()


def emit(figures: Figures) -> None:
    print(json.dumps(figures), flush=True)


def output_of(arguments: list[str], ranks: int | None) -> Figures:
    """What a Python script emits, under mpiexec unless `ranks` is None."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    launcher = [] if ranks is None else [shutil.which("mpiexec", path=path) or "mpiexec", "-n", str(ranks)]
    environment = os.environ | {"PATH": path, "MPIEXEC_TIMEOUT": str(TIMEOUT_SECONDS)}
    command = [*launcher, sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS + 10)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])
