"""How a step of `moe small` grows with ten times the work, and what ranks and threads do for `moe medium`.

    python benchmarks/scaling.py [--tcp]

Memory is the growth of the peak resident set, from after the kernels have been loaded.
"""

import argparse
import json
import statistics
from collections.abc import Callable

import measure
from measure import MOE_SIZES, RANKS, Figures, output_of
from network import output_across

TURNS = 3
GROWN = {
    "as it is": {},
    "10x the batch": {"batch": 160},
    "10x the context": {"context": 640},
    "10x the experts": {"experts": 80},
    "10x the tensors": {"layers": 24},
}


def as_rank(size: str, changes: dict[str, int]) -> None:
    import run_shardwise  # only here, since importing it starts MPI

    import shardwise as sw

    run_shardwise.moe_step("small", width=8, hidden=8, context=4)()
    before = measure.peak_mib()
    seconds = measure.median_seconds(run_shardwise.moe_step(size, **changes), 1, sw.barrier)
    if sw.get_rank() == 0:
        measure.emit({"ms": 1e3 * seconds, "mib": measure.peak_mib() - before})


def script(size: str, changes: dict[str, int]) -> list[str]:
    return [__file__, "--as-rank", size, json.dumps(changes)]


def in_turns(runs: dict[str, Callable[[], Figures]]) -> dict[str, Figures]:
    turns = [{name: run() for name, run in runs.items()} for _ in range(TURNS)]
    return {name: {key: statistics.median(turn[name][key] for turn in turns) for key in ("ms", "mib")} for name in runs}


def with_more_work() -> None:
    results = in_turns({name: lambda c=c: output_of(script("small", c), RANKS) for name, c in GROWN.items()})
    print(f"\n{'moe small':<18}{'matmul work':>12}{'weights':>9}{'time':>19}{'memory':>19}")
    first, small = results["as it is"], MOE_SIZES["small"]
    for name, figures in results.items():
        work, weights = (
            count(**small | GROWN[name]) / count(**small) for count in (measure.matmul_flops, measure.weight_count)
        )
        measured = (
            f"{figures[key]:>8.0f} {unit:<3}{figures[key] / first[key]:>6.1f}x"
            for key, unit in (("ms", "ms"), ("mib", "MiB"))
        )
        print(f"{name:<18}{work:>11.1f}x{weights:>8.1f}x{''.join(measured)}", flush=True)


def with_more_cores(over_tcp: bool) -> None:
    medium = script("medium", {})
    runs = {
        "one process, one thread": lambda: output_of(medium, None, OMP_NUM_THREADS="1"),
        "one process, all cores": lambda: output_of(medium, None),
        f"{RANKS} ranks": lambda: output_of(medium, RANKS),
        f"{2 * RANKS} ranks": lambda: output_of(medium, 2 * RANKS),
    }
    if over_tcp:
        runs[f"{RANKS} ranks, TCP at 10 Gbit/s"] = lambda: output_across(medium, 10_000)
    results = in_turns(runs)
    print("\nmoe medium")
    for name, figures in results.items():
        print(f"{name:<28}{figures['ms']:>6.0f} ms{results['one process, one thread']['ms'] / figures['ms']:>7.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tcp", action="store_true", help="also between two network namespaces, which needs root")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return as_rank(arguments.as_rank[0], json.loads(arguments.as_rank[1]))
    with_more_work()
    with_more_cores(arguments.tcp)


if __name__ == "__main__":
    main()
