"""Run workloads on Shardwise and on its peers, in turns, and print the ratios.

    python benchmarks/compare.py moe --size small
    python benchmarks/compare.py dispatch reshard tp_mlp

Timings drift from minute to minute, so each ratio is the median of the ratios within a turn.
"""

import argparse
import importlib.util
import statistics
from pathlib import Path

from measure import MOE_SIZES, RANKS, Figures, output_of

PEERS = {
    "dispatch": ("torch", "jax"),
    "reshard": ("torch",),
    "tp_mlp": ("torch", "jax"),
    "moe": ("torch", "jax"),
}


def run(contender: str, workload: str, size: str) -> Figures:
    script = str(Path(__file__).with_name(f"run_{contender}.py"))
    return output_of([script, workload, "--size", size], RANKS if contender == "shardwise" else None)


def compare(workload: str, size: str, turns: int) -> None:
    peers = [peer for peer in PEERS[workload] if importlib.util.find_spec(peer)]
    for missing in sorted({*PEERS[workload]} - {*peers}):
        print(f"{missing} is not installed, and is left out; it comes with the `bench` extra")
    results = [{name: run(name, workload, size) for name in ("shardwise", *peers)} for _ in range(turns)]
    title = f"{workload} {size}" if workload == "moe" else workload
    print(f"\n{title:<18}{'shardwise':>10}" + "".join(f"{peer:>10}{'ratio':>9}" for peer in peers))
    for figure in results[0]["shardwise"]:
        row = f"{figure:<18}{statistics.median(turn['shardwise'][figure] for turn in results):>10.1f}"
        for peer in peers:
            if figure in results[0][peer]:
                ratio = statistics.median(turn[peer][figure] / turn["shardwise"][figure] for turn in results)
                row += f"{statistics.median(turn[peer][figure] for turn in results):>10.1f}{ratio:>8.2f}x"
            else:
                row += " " * 19
        print(row.rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(PEERS)} (default: all)")
    parser.add_argument("--size", choices=MOE_SIZES, default="small", help="of the moe model")
    parser.add_argument("--turns", type=int, default=3, help="how often each contender runs (default: %(default)s)")
    arguments = parser.parse_args()
    if not set(arguments.workloads) <= set(PEERS) or arguments.turns < 1:
        parser.error(f"choose workloads from {', '.join(PEERS)}, and at least one turn")
    print(f"{RANKS} ranks. A ratio is the peer's time over Shardwise's: above 1, Shardwise is faster.")
    for workload in arguments.workloads or PEERS:
        compare(workload, arguments.size, arguments.turns)


if __name__ == "__main__":
    main()
