"""A training step of examples/train_dgc.py's model over a slow link: with dense momentum, and at 99.9% sparsity.

python benchmarks/dgc_network.py --megabits 200
"""

import argparse
import sys
from pathlib import Path

from measure import RANKS, emit, median_seconds, output_of
from network import output_across


def as_rank() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import numpy as np
    import train_dgc as example

    import shardwise as sw  # only here, since importing it starts MPI
    from shardwise import optim

    mesh = sw.init_mesh(dp=-1)
    windows = np.random.default_rng(0).integers(0, 256, (example.BATCH, example.CONTEXT + 1), np.uint8)

    def seconds(kind: type) -> float:
        model = sw.shard_layer(example.LanguageModel(), mesh)
        optimizer = kind(model.parameters(), lr=0.01, momentum=0.9)

        def step() -> None:
            example.loss_of(model, windows, mesh).backward()
            optimizer.step()
            optimizer.zero_grad()

        return median_seconds(step, 5, sw.barrier)

    figures = {"dense": seconds(optim.SGD), "dgc": seconds(optim.DGCMomentum)}
    if sw.get_rank() == 0:
        emit(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabits", type=int, default=200, help="the link's speed (default: %(default)s)")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return as_rank()
    script = [str(Path(__file__).resolve()), "--as-rank"]
    for link, run in (
        ("shared memory", lambda: output_of(script, RANKS)),
        (f"{arguments.megabits} Mbit/s", lambda: output_across(script, arguments.megabits)),
    ):
        dense, dgc = run().values()
        print(f"{link:<16}dense {dense * 1e3:7.1f} ms   DGC {dgc * 1e3:7.1f} ms   {dense / dgc:5.1f}x", flush=True)


if __name__ == "__main__":
    main()
