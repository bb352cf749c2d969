"""A training step on a table of 1,000,000 rows, beside one on 10,000: sparse gradients should make them cost the same.

python benchmarks/sparse_embedding.py
"""

import argparse
import statistics

from measure import RANKS, Figures, emit, median_seconds, output_of

HEIGHTS, WIDTH, BATCH, TURNS = (10_000, 1_000_000), 64, 1024, 5


def as_rank() -> None:
    import shardwise as sw  # only here, since importing it starts MPI
    from shardwise import nn, optim

    mesh = sw.init_mesh(dp=-1)

    def stepper(height: int, placement: object, make_optimizer: object, sparse: bool) -> object:
        table = sw.shard_layer(nn.Embedding(height, WIDTH, sparse=sparse), mesh, {"weight": [placement]})
        optimizer = make_optimizer(table.parameters())

        def step() -> None:
            table(sw.randint(0, height, BATCH, mesh=mesh, placements=[sw.Shard(0)])).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    cases = {
        "SGD": (lambda p: optim.SGD(p, 0.1), True),
        "Adagrad": (optim.Adagrad, True),
        "lazy Adam": (lambda p: optim.Adam(p, lazy_mode=True), True),
        "SGD, dense gradient": (lambda p: optim.SGD(p, 0.1), False),
    }
    figures: Figures = {}
    for name, (make_optimizer, sparse) in cases.items():
        for where, placement in (("replicated", sw.Replicate()), ("by row", sw.Shard(0))):
            steps = [stepper(height, placement, make_optimizer, sparse) for height in HEIGHTS]
            turns = [
                [median_seconds(step, 20 if sparse else 1, sw.barrier) for step in steps]
                for _ in range(TURNS if sparse else 1)
            ]
            for height, times in zip(HEIGHTS, zip(*turns, strict=True), strict=True):
                figures[f"{name}, {where}|{height}"] = statistics.median(times)
    if sw.get_rank() == 0:
        emit(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().as_rank:
        return as_rank()
    figures = output_of([__file__, "--as-rank"], RANKS)
    print(f"{'':<34}{HEIGHTS[0]:>10,} rows{HEIGHTS[1]:>12,} rows   ratio")
    for case in dict.fromkeys(key.partition("|")[0] for key in figures):
        small, large = (figures[f"{case}|{height}"] for height in HEIGHTS)
        print(f"{case:<34}{small * 1e3:12.2f} ms{large * 1e3:14.2f} ms{large / small:7.2f}x")


if __name__ == "__main__":
    main()
