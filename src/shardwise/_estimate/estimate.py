"""`shardwise plan`: from the dry run of a step to an estimate of its time."""

from collections.abc import Mapping
from typing import Any

from shardwise._debug.tables import size, table
from shardwise._estimate.dry_run import DryRun
from shardwise.dist.comm.tracing import Collective

OTHER_AXES = ""  # the key of the bandwidth that holds unless an axis has its own


def estimate(step: DryRun, tflops: float, bandwidths: Mapping[str, float], latency: float) -> dict[str, Any]:
    """As JSON. Bandwidths are in GB/s, and the latency of a collective in microseconds. Nothing overlaps."""
    axes: dict[str, dict[str, float]] = {}
    for entry in step.collectives:
        row = axes.setdefault("+".join(entry.axes) or "-", dict.fromkeys(("calls", "bytes", "sent", "seconds"), 0))
        slowest, sent = min(bandwidths.get(axis, bandwidths[OTHER_AXES]) for axis in entry.axes or [""]), _sent(entry)
        for name, amount in zip(row, (1, entry.nbytes, sent, latency / 1e6 + sent / slowest / 1e9), strict=True):
            row[name] += amount
    computing = step.flops / tflops / 1e12
    return {
        "measured_over": step.span,
        "parameters": step.parameters,
        "peak_bytes": step.peak_bytes,
        "resting_bytes": step.resting_bytes,
        "matmul_flops": step.flops,
        "matmul_seconds": computing,
        "axes": dict(sorted(axes.items())),
        "step_seconds": computing + sum(row["seconds"] for row in axes.values()),
    }


def report(found: dict[str, Any], ranks: int, rank: int) -> str:
    facts = [
        ("parameters", f"{found['parameters']:,} on all ranks together"),
        ("peak memory", f"{size(found['peak_bytes'])} in tensors, {size(found['resting_bytes'])} as the step ends"),
        ("matmul work", f"{found['matmul_flops'] / 1e9:,.2f} GFLOP in {found['matmul_seconds']:.4g} s"),
        ("step time", f"{found['step_seconds']:.4g} s, with nothing overlapped"),
    ]
    traffic = [
        (name, str(row["calls"]), size(row["bytes"]), size(row["sent"]), f"{row['seconds']:.4g}")
        for name, row in found["axes"].items()
    ]
    traffic = [("mesh axis", "collectives", "bytes", "sent", "seconds"), *traffic]
    heading = f"An estimate for rank {rank} of {ranks}, over {found['measured_over']}"
    return "\n\n".join([heading, table(facts), table(traffic, range(1, 5)) if found["axes"] else "No communication"])


def _sent(entry: Collective) -> int:
    """What leaves this rank, as with a ring."""
    count = len(entry.ranks)
    factor = {"all_gather": count, "all_reduce": 2}.get(entry.kind, 1)
    return entry.nbytes * factor * (count - 1) // count
