"""Run the workloads on Shardwise, on its peers and on the bare machine, in turns, and hold the ratios to the targets.

    python benchmarks/compare.py
    python benchmarks/compare.py dispatch moe_small --turns 9

Timings drift from minute to minute, so each ratio is the median of the ratios within a turn.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import startup
from measure import MOVES, RANKS, Figures, output_of

Turn = dict[str, Figures]  # by contender


class Row(NamedTuple):
    figure: str
    against: str  # contenders, of which the best counts
    least: float | None = None  # the target for their figure over Shardwise's
    most: float | None = None  # or for Shardwise's over theirs
    theirs: str = ""  # their figure, if it is another


def reshard_rows() -> Iterator[Row]:
    for move in MOVES:
        yield Row(f"{move}_32_us", "torch", least=30)
        # All-to-all has no bare form here, and is held to the time of an all-gather.
        yield Row(f"{move}_32_us", "bare", most=2, theirs="s_to_r_32_us" * (move == "s0_to_s1"))
        yield Row(f"{move}_512_us", "torch")
        yield Row(f"{move}_2048_us", "torch", least=2)
        if move != "s0_to_s1":  # which must also pack
            yield Row(f"{move}_2048_us", "bare", most=0.7 if move == "p_to_r" else 1.25)


EACH_PEER = [Row("step_ms", "torch"), Row("step_ms", "jax")]
# A contender's name may end in settings. The LoRA target is for float32 arithmetic.
EXPERT_KERNELS = ("eager", "grouped_mm")
TUNERS = " ".join(f"transformers:float32:{kind}" for kind in EXPERT_KERNELS)
GENERATORS = " ".join(f"transformers:{dtype}:{kind}" for dtype in ("bfloat16", "float32") for kind in EXPERT_KERNELS)
PRETRAINED = {
    "lora": [Row("token_ms", TUNERS, least=1.3), Row("token_ms", "bare"), Row("peak_mib", TUNERS, most=0.5)],
    "generate": [
        Row("token_ms", GENERATORS, least=2),
        Row("peak_mib", GENERATORS),
        Row("rank_peak_mib", "shardwise", most=1, theirs="allowed_mib"),
    ],
}
ROWS = {
    "dispatch": [
        Row("add_us", "torch", least=1, theirs="plain_add_us"),
        Row("add_us", "torch"),
        Row("add_us", "jax"),
        Row("add_recorded_us", "torch", least=10),
        Row("matmul_us", "torch"),
    ],
    "reshard": list(reshard_rows()),
    "tp_mlp": [Row("step_ms", "torch"), Row("step_ms", "jax", least=1.3)],
    "moe_small": [*EACH_PEER, Row("step_ms", "torch jax", least=1.5), Row("step_ms", "bare")],
    "moe_medium": [
        *EACH_PEER,
        Row("step_ms", "torch jax", least=1.35),
        Row("step_ms", "bare", least=0.83),
        Row("peak_mib", "torch", most=0.6),
    ],
    "autocast": [Row("step_ms", "shardwise", least=1.4, theirs="float32_ms"), Row("step_ms", "torch", least=1)],
    "formula": [Row("step_ms", "shardwise", theirs="plain_ms")],
    **PRETRAINED,
}
WORKLOADS = [*ROWS, "startup", "first_token"]


def run(contender: str, workload: str) -> Figures:
    name, *settings = contender.split(":")
    script = "run_pretrained.py" if name == "shardwise" and workload in PRETRAINED else f"run_{name}.py"
    ranks = RANKS if name in ("shardwise", "bare") else None
    return output_of([str(Path(__file__).with_name(script)), workload, *settings], ranks)


def compare(workload: str, turns: int) -> None:
    wanted = dict.fromkeys(name for row in ROWS[workload] for name in row.against.split())
    present = [name for name in wanted if name == "bare" or importlib.util.find_spec(name.partition(":")[0])]
    for missing in sorted({*wanted} - {*present}):
        print(f"{missing} is not installed, and is left out; `make bench` installs it")
    run("shardwise", workload)  # the compiler's memory is no part of the peak
    results = [{name: run(name, workload) for name in dict.fromkeys(["shardwise", *present])} for _ in range(turns)]
    print(f"\n{workload:<18}{'shardwise':>10}  {'against the best of':<34}{'':>9}{'ratio':>8}  {'range':<14}target")
    for row in ROWS[workload]:
        if {*row.against.split()} <= {*present}:
            print(line(row, results), flush=True)


def line(row: Row, results: list[Turn]) -> str:
    ours = [turn["shardwise"][row.figure] for turn in results]
    theirs = [min(turn[name][row.theirs or row.figure] for name in row.against.split()) for turn in results]
    ratios = [a / b if row.most else b / a for a, b in zip(ours, theirs, strict=True)]
    ratio, target = statistics.median(ratios), ""
    if row.least:
        target = f"at least {row.least}: {'met' if ratio >= row.least else 'MISSED'}"
    elif row.most:
        target = f"at most {row.most}: {'met' if ratio <= row.most else 'MISSED'}"
    best = min(row.against.split(), key=lambda name: sum(turn[name][row.theirs or row.figure] for turn in results))
    against, spread = f"{best} {row.theirs}", f"{min(ratios):.2f}-{max(ratios):.2f}"
    figures = f"{statistics.median(ours):>10.2f}  {against:<34}{statistics.median(theirs):>9.2f}"
    return f"{row.figure:<18}{figures}{ratio:>8.2f}  {spread:<14}{target}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--turns", type=int, default=5, help="how often each contender runs (default: %(default)s)")
    arguments = parser.parse_args()
    if not {*arguments.workloads} <= {*WORKLOADS} or arguments.turns < 1:
        parser.error(f"choose workloads from {', '.join(WORKLOADS)}, and at least one turn")
    print(f"{RANKS} ranks. A ratio is their figure over Shardwise's, or beside 'at most', Shardwise's over theirs.")
    for workload in arguments.workloads or WORKLOADS:
        if workload == "startup":
            startup.report(arguments.turns)
        elif workload == "first_token":
            startup.report_first_token(arguments.turns)
        else:
            compare(workload, arguments.turns)


if __name__ == "__main__":
    main()
