"""Kill a job at random moments of saving, and require that the old or the new checkpoint loads whole each time.

Each job checks what the one before it left, on another number of ranks, and then does nothing but save.
`benchmarks/checkpoints.py kills` runs it at length.
"""

import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # for `support`, when this is run as a script

from support.launching import started

import shardwise as sw


def arrays_of(number):
    return [np.arange(40_000.0 * size).reshape(-1, 100) + number for size in (1, 2, 3)]


def state_of(number):
    mesh, placements = sw.init_mesh(x=-1), (sw.Shard(0), sw.Shard(1), sw.Replicate())
    tensors = [
        sw.shard_tensor(x, mesh, [placement]) for x, placement in zip(arrays_of(number), placements, strict=True)
    ]
    return {"number": number, "tensors": tensors}


def job(folder, is_first, wait):
    state = state_of(0)
    if is_first:
        sw.save_state_dict(state, folder)
    sw.load_state_dict(state, folder)
    for tensor, expected in zip(state["tensors"], arrays_of(state["number"]), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), expected)
    processes = sw.dtensor_from_local(sw.tensor([os.getpid()]), sw.init_mesh(x=-1), [sw.Shard(0)]).tolist()
    if sw.get_rank() == 0:
        print(state["number"], *processes, flush=True)
    for number in itertools.count(state["number"] + 1):
        sw.save_state_dict(state_of(number), folder, wait=wait)
        if sw.get_rank() == 0:
            print(number if wait else number - 1, flush=True)  # the last that is known to be whole


def kill_repeatedly(kills, wait=True, seed=0):
    """Returns how often each outcome was seen."""
    rng, outcomes, finished = random.Random(seed), Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(kills + 1):
            with started(__file__, folder, turn, wait, ranks=2 + turn % 2, warm=True, timeout=120) as process:
                opening = process.stdout.readline()
                assert opening, process.stderr.read()
                loaded, *processes = map(int, opening.split())
                ahead = 1 if wait else 2  # a save behind may take effect before the one before it is reported
                assert finished <= loaded <= finished + ahead, f"save {finished} was whole, but {loaded} was loaded"
                outcomes["the new one loaded" if loaded > finished else "the old one loaded"] += turn > 0
                time.sleep(rng.uniform(0, 0.15))
                for victim in rng.sample(processes, rng.randint(1, len(processes))):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(victim, signal.SIGKILL)
                lines = process.stdout.read().splitlines()
                finished = max([loaded, *(int(line) for line in lines if line.isdigit())])
            saves = {path.name.split("-")[1] for path in Path(folder).glob("*.safetensors")}
            outcomes["files of two saves were there"] += len(saves) == 2 and turn < kills
            assert len(saves) <= 2, "what killed saves leave must not pile up"
    return outcomes


if __name__ == "__main__":
    job(sys.argv[1], is_first=sys.argv[2] == "0", wait=sys.argv[3] == "True")
