"""How long it takes to import Shardwise, and to get from mpiexec to a first training step or a first token."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import MODEL, RANKS, TIMEOUT_SECONDS, launching

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_moe.py"


def seconds_to_a_line(arguments: list[str], ranks: int | None, **variables: str) -> float:
    command, environment = launching(arguments, ranks)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment | variables, text=True, **streams) as process:
        process.stdout.readline()
        seconds, (_, errors) = time.perf_counter() - start, process.communicate(timeout=TIMEOUT_SECONDS)
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{errors}")
    return seconds


def report(turns: int) -> None:
    imports = [seconds_to_a_line(["-c", "import shardwise; print(flush=True)"], None) for _ in range(turns)]
    with tempfile.TemporaryDirectory() as cache:
        first_step = [str(EXAMPLE), "--steps", "1", "--log", "/dev/stdout"]
        cold, *warm = (seconds_to_a_line(first_step, RANKS, NUMBA_CACHE_DIR=cache) for _ in range(1 + turns))
    print("\nstartup")
    for name, times, most in (("import", imports, 1), ("first step, warm", warm, 3), ("first step, cold", [cold], 10)):
        _show(name, times, most)


def report_first_token(turns: int) -> None:
    """The first run downloads the model and compiles the kernels, and does not count."""
    command = ["-m", "shardwise", "generate", MODEL, "--prompt", "Name a prime number.", "--max-new-tokens", "1"]
    print()
    _show("first token", [seconds_to_a_line(command, RANKS) for _ in range(1 + turns)][1:], 10)


def _show(name: str, times: list[float], most: float) -> None:
    seconds = statistics.median(times)
    print(f"{name:<18}{seconds:>8.2f} s  at most {most}: {'met' if seconds <= most else 'MISSED'}", flush=True)
