"""Resident memory over a long run of the example's small model.

mpiexec -n 2 python benchmarks/endurance.py [STEPS]
"""

import os
import sys
from pathlib import Path

import numpy as np

import shardwise as sw
from shardwise import optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_moe


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def main(steps: int) -> None:
    mesh, size = sw.init_mesh(ep=-1), train_moe.SIZES["small"]
    model, rng = train_moe.build(size, mesh), np.random.default_rng(0)
    optimizer = optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        windows = rng.integers(train_moe.VOCABULARY, size=(size.batch, size.context + 1), dtype=np.uint8)
        train_moe.train_step(model, optimizer, *train_moe.place(windows, mesh))
        if step % max(1, steps // 10) == 0:
            each = sw.dtensor_from_local(sw.tensor([resident_mib()]), mesh, [sw.Shard(0)]).tolist()
            if sw.get_rank() == 0:
                print(f"step {step:>6}:", *(f"{mib:7.1f}" for mib in each), "MiB", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
