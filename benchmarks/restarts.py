"""A run under `shardwise run` whose ranks are killed at random, beside an undisturbed one.

python benchmarks/restarts.py [--kills 20] [--steps 500] [-n 2] [--min-ranks M] [--launcher COMMAND]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SAMPLES, BATCH, SAVE_EVERY = 203, 12, 5  # an epoch ends with a short batch, and seldom at a save
TIMEOUT_SECONDS = 900


def train(steps: int) -> None:
    """Each attempt appends to the log, so that the steps which are repeated are compared too."""
    import numpy as np

    import shardwise as sw
    from shardwise import nn, optim, scripting

    mesh, rng = sw.init_mesh(dp=-1), np.random.default_rng(0)
    samples = [(number, x, np.sin(x[:1])) for number, x in enumerate(rng.normal(size=(SAMPLES, 8)).astype("float32"))]
    loader = sw.shard_dataloader(samples, mesh, [sw.Shard(0)], batch_size=BATCH, shuffle=True, seed=0)
    sw.manual_seed(0)
    model = sw.shard_layer(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1)), mesh)
    optimizer = optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "data": loader}
    processes = sw.dtensor_from_local(sw.tensor([os.getpid()]), mesh, [sw.Shard(0)]).tolist()
    with scripting.Checkpointer("run", state, SAVE_EVERY, resume=True) as run, open("log", "a", buffering=1) as log:
        while run.steps_done < steps:
            for numbers, x, y in loader:
                loss = (model(x) - y).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                entry = {"step": run.steps_done + 1, "loss": loss.item(), "samples": numbers.tolist()}
                if sw.get_rank() == 0:
                    log.write(json.dumps(entry | {"processes": processes, "time": time.time()}) + "\n")
                run.step()
                if run.steps_done == steps:
                    break


def read(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def last(log: Path) -> dict[str, Any]:
    lines = log.read_bytes().rsplit(b"\n", 2) if log.exists() else []
    return json.loads(lines[-2]) if len(lines) > 1 else {"step": 0, "processes": []}


def run(args: argparse.Namespace, kills: int) -> tuple[list[dict[str, Any]], list[float]]:
    """The log, and the times of the kills. Each comes a random moment after a random step, so some fall in a save."""
    rng, times, dead = random.Random(args.seed), [], []
    flags = ["-n", args.ranks, "--restarts", kills, "--min-ranks", args.min_ranks or args.ranks]
    script = [Path(__file__).resolve(), "--train", "--steps", args.steps]
    command = [sys.executable, "-m", "shardwise", "run", "--launcher", args.launcher, *flags, *script]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        log, deadline = Path(folder, "log"), time.monotonic() + TIMEOUT_SECONDS
        job = subprocess.Popen([*map(str, command)], cwd=folder, stdout=output, stderr=output)
        for step in sorted(rng.sample(range(1, args.steps * 9 // 10), kills)):
            while job.poll() is None and time.monotonic() < deadline:
                if (entry := last(log))["step"] >= step and entry["processes"] != dead:
                    time.sleep(rng.uniform(0, 0.005))
                    os.kill(rng.choice(dead := entry["processes"]), signal.SIGKILL)
                    times.append(time.time())
                    break
                time.sleep(0.002)
        if job.wait(deadline - time.monotonic()) or len(times) != kills:
            output.seek(0)
            sys.exit(f"the run ended with status {job.returncode} after {len(times)} kills:\n{output.read()[-4000:]}")
        return read(log), times


def main(args: argparse.Namespace) -> None:
    (calm, _), (disturbed, kills) = run(args, 0), run(args, args.kills)
    pairs = [(entry, calm[entry["step"] - 1]) for entry in disturbed]
    is_whole = {entry["step"] for entry in disturbed} == {*range(1, args.steps + 1)}
    is_in_order = all(entry["samples"] == expected["samples"] for entry, expected in pairs)
    error = max(abs(entry["loss"] / expected["loss"] - 1) for entry, expected in pairs)
    starts = sorted({tuple(entry["processes"]): entry["time"] for entry in reversed(disturbed)}.values())
    pauses = sorted(start - kill for start, kill in zip(starts[1:], kills, strict=True))
    print(f"{len(kills)} kills in {args.steps} steps, from {args.ranks} ranks to {len(disturbed[-1]['processes'])}")
    print(f"every step was taken: {is_whole}; {len(disturbed) - args.steps} were repeated")
    print(f"the data order holds: {is_in_order}")
    print(f"the largest relative difference of a loss: {error:.1e}")
    print(f"from a kill to the next step: {pauses[len(pauses) // 2]:.1f} s (median)")
    sys.exit(not (is_whole and is_in_order and error <= (1e-4 if args.min_ranks else 0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("-n", dest="ranks", type=int, default=2)
    parser.add_argument("--min-ranks", type=int)
    parser.add_argument("--launcher", default="mpiexec")
    parser.add_argument("--seed", type=int, default=0, help="for the kills")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    train(arguments.steps) if arguments.train else main(arguments)
