"""What `shardwise plan` prints of a dry run."""

from dataclasses import asdict
from typing import Any

from shardwise._debug.tables import size, table
from shardwise._estimate.clock import DryRun
from shardwise._estimate.machine import Machine, Work


def estimate(steps: dict[int, DryRun], rank: int, machine: Machine) -> dict[str, Any]:
    """As JSON. `steps` has that of `rank`, and any others that were simulated with it."""
    step = steps[rank]
    return {
        "measured_over": step.span,
        "parameters": step.parameters,
        "peak_bytes": step.peak_bytes,
        "resting_bytes": step.resting_bytes,
        "matmul_flops": step.work.flops,
        "matmul_seconds": machine.seconds(Work(flops=step.work.flops)),
        "compute_seconds": step.computing,
        "axes": {axes: asdict(row) for axes, row in sorted(step.traffic.items())},
        "step_seconds": max(each.seconds for each in steps.values()),
        "stages": [
            {"rank": own, "peak_bytes": each.peak_bytes, "compute_seconds": each.computing}
            for own, each in steps.items()
            if len(steps) > 1
        ],
    }


def report(found: dict[str, Any], ranks: int, rank: int) -> str:
    waiting = max(found["step_seconds"] - found["compute_seconds"], 0)
    facts = [
        ("parameters", f"{found['parameters']:,} on all ranks together"),
        ("peak memory", f"{size(found['peak_bytes'])} in tensors, {size(found['resting_bytes'])} as the step ends"),
        ("matmul work", f"{found['matmul_flops'] / 1e9:,.2f} GFLOP in {found['matmul_seconds']:.4g} s"),
        ("step time", f"{found['step_seconds']:.4g} s, of which the rank waits for {waiting:.4g} s"),
    ]
    traffic = [
        (name, str(row["calls"]), size(row["bytes"]), size(row["sent"]), f"{row['seconds']:.4g}")
        for name, row in found["axes"].items()
    ]
    stages = [(str(row["rank"]), size(row["peak_bytes"]), f"{row['compute_seconds']:.4g}") for row in found["stages"]]
    parts = [f"An estimate for rank {rank} of {ranks}, over {found['measured_over']}", table(facts)]
    if traffic:
        parts.append(table([("mesh axis", "collectives", "bytes", "sent", "seconds"), *traffic], range(1, 5)))
    else:
        parts.append("No communication")
    if stages:
        parts.append(table([("stage at rank", "peak memory", "seconds computing"), *stages], range(3)))
    return "\n\n".join(parts)


def summary(step: DryRun) -> tuple[str, str, str]:
    """The cells under `SUMMARY`."""
    return f"{step.seconds:.3g} s", size(step.peak_bytes), size(step.sent)


SUMMARY = "step time", "peak memory", "sent"
