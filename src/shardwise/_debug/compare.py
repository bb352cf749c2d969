"""`shardwise compare`: the first op whose global value on several ranks is not the one that a single rank gives."""

import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwise._debug.recording import Entry, magnitude
from shardwise._debug.runs import Run
from shardwise._debug.tables import printable, size
from shardwise.core.tensor.dtypes import HALVES, as_dtype, is_float
from shardwise.dist.layout.tiling import Array

_TOLERANCES = {8: 1e-8, 4: 1e-3, 2: 5e-2}  # by the size of a float, as a share of the largest magnitude
_ROUNDING = "if the values look alike, rounding may have grown; to tell, call sw.set_default_dtype('float64')"


def compare(script: Sequence[str], ranks: int, launcher: list[str], tolerance: float | None, most_bytes: int) -> int:
    """Prints its finding. Returns 0 if the runs agree, 1 if they differ, and 2 if that could not be told."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which ends the job and clears the folder
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder, np.errstate(all="ignore"):
        alone = Run(Path(folder, "alone"), [], script, most_bytes)
        if alone.failure:
            return _say(f"on one rank the script fails, with {alone.failure}", 2)
        together = Run(Path(folder, "together"), [*launcher, "-n", str(ranks)], script, most_bytes)
        compared, least = 0, 0.0
        for key, ((_, entry),) in alone.shards.items():
            if key not in together.shards or together.is_local_work(key):
                continue
            ((_, expected),), other = alone.versions(key), together.shards[key][0][1]
            versions = list(together.versions(key))
            for replica, found in versions:
                allowed = (
                    max(least, _TOLERANCES.get(as_dtype(entry.dtype).itemsize, 0)) if tolerance is None else tolerance
                )
                if how := _difference(entry, other, expected, found, allowed, f"{ranks} ranks{replica}"):
                    lines = [f"{entry.source}: {entry.what} is the first to differ", f"  of {other.operands}"]
                    lines += [f"  {how}", f"{compared} earlier value(s) agree"]
                    lines += _unmatched(alone, together, ranks, key)
                    is_update = entry.what.endswith("_") and entry.dtype != "float64" and " element(s) " in how
                    return _say("\n".join(lines + [_ROUNDING] * is_update), 1)
                # One 16-bit number that has rounded the other way shows in all that is computed from it.
                if as_dtype(entry.dtype) in HALVES and not np.array_equal(found, expected, equal_nan=True):
                    least = allowed
            compared += bool(versions)
    if together.failure:
        return _say(
            f"{compared} value(s) agree, and then on {ranks} ranks the script fails, with {together.failure}", 2
        )
    if not compared:
        return _say("the runs have no op in common, so nothing was compared", 2)
    agreed = f"all {compared} value(s) agree between 1 rank and {ranks}"
    if alone.is_full or together.is_full:
        return _say(f"{agreed}\nthe script was stopped after {size(most_bytes)} of values; --most-mib raises that", 0)
    notes = list(_unmatched(alone, together, ranks))
    for entry in alone.lacking_in(together) + together.lacking_in(alone):
        if entry.what.endswith("_"):
            return _say("\n".join([f"{entry.source}: {entry.what} updates a tensor in only one run", *notes]), 1)
    return _say("\n".join([agreed, *notes]), 0)


def _unmatched(alone: Run, together: Run, ranks: int, before: str | None = None) -> Iterator[str]:
    for run, other, name in ((alone, together, "1 rank"), (together, alone, f"{ranks} ranks")):
        if extra := run.lacking_in(other, before):
            yield f"{len(extra)} on {name} had no counterpart, the first {extra[0].what} at {extra[0].source}"


def _difference(entry: Entry, other: Entry, expected: Array, found: Array, tolerance: float, ranks: str) -> str:
    if (entry.shape, entry.dtype) != (other.shape, other.dtype):
        return f"1 rank gives {entry.dtype}{entry.shape}, and {ranks} give {other.dtype}{other.shape}"
    if not is_float(as_dtype(entry.dtype)):
        return _elements(expected != found, expected, found, ranks)
    # A result that cancels to nothing still has the rounding of its operands.
    slack = tolerance * max(magnitude(expected), entry.scale / 10)
    if how := _elements(~np.isclose(found, expected, tolerance, slack, equal_nan=True), expected, found, ranks):
        return how
    if entry.what.endswith("_"):  # an update may be too small to show in what it updates
        for name, own in entry.numbers.items():
            if not np.isclose(theirs := other.numbers.get(name, own), own, tolerance, 0, equal_nan=True):
                return f"its {name} is {own:.9g} on 1 rank, and {theirs:.9g} on {ranks}"
    return ""


def _elements(differs: Array, expected: Array, found: Array, ranks: str) -> str:
    if not differs.any():
        return ""
    first = tuple(map(int, np.unravel_index(np.argmax(differs), np.shape(differs))))
    values = [f"{x[first]:.9g}" if x.dtype.kind == "f" else x[first] for x in (expected, found)]
    count = f"{np.count_nonzero(differs)} of {differs.size} element(s) differ"
    return f"{count}; at {list(first)}, 1 rank gives {values[0]}, and {ranks} give {values[1]}"


def _say(finding: str, status: int) -> int:
    print(*map(printable, finding.splitlines()), sep="\n")
    return status
