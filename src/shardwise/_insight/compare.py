"""`shardwise compare`: the first op whose global value on several ranks is not the one that a single rank gives."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._insight.recording import Entry
from shardwise._insight.scripts import search_path
from shardwise._insight.tables import printable, size
from shardwise.core.dtypes import as_dtype, is_float
from shardwise.dist.layout import Array

_TOLERANCES = {8: 1e-8, 4: 1e-3, 2: 5e-2}  # by the size of a float, as a share of the largest magnitude
_SHOWN_OF_A_FAILURE = 4000
_RECORD = "import sys; from shardwise._insight.recording import record; record(*sys.argv[1:])"


class _Run:
    def __init__(self, folder: Path, launcher: list[str], script: Sequence[str], most_bytes: int) -> None:
        folder.mkdir()
        command = [*launcher, sys.executable, "-c", _RECORD, str(folder), str(most_bytes), *script]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        ended = subprocess.run(command, env=os.environ | {"PATH": search_path()}, errors="replace", **streams)
        self.is_full = (folder / "full").exists()
        failed = ended.returncode and not self.is_full
        self.failure = f"status {ended.returncode}:\n{ended.stderr[-_SHOWN_OF_A_FAILURE:].rstrip()}" if failed else ""
        self.pieces: dict[str, list[tuple[Path, Entry]]] = {}
        for index in sorted(folder.glob("*.index"), key=lambda path: int(path.stem)):
            for line in index.read_text().split("\n")[:-1]:  # an abort may have cut the last one short
                entry = Entry(*json.loads(line))
                self.pieces.setdefault(entry.key, []).append((index.with_suffix(".values"), entry))

    def versions(self, key: str) -> Iterator[tuple[str, Array]]:
        """The global value, once for each replica, with the rank that sets it apart. Nothing, if pieces are missing."""
        first = self.pieces[key][0][1]
        replicas: dict[Any, list[tuple[Path, Entry]]] = {}
        for path, entry in self.pieces[key]:
            if (entry.shape, entry.dtype) == (first.shape, first.dtype):
                replicas.setdefault((entry.term, *entry.start, *entry.lengths), []).append((path, entry))
        if sum(np.prod(own[0][1].lengths) for own in replicas.values()) != first.terms * np.prod(first.shape):
            return
        dtype = as_dtype(first.dtype)
        for turn in range(max(map(len, replicas.values()))):
            whole, chosen = np.zeros(first.shape, np.float64 if is_float(dtype) else dtype), []
            for own in replicas.values():
                path, entry = own[min(turn, len(own) - 1)]
                index = tuple(slice(start, start + n) for start, n in zip(entry.start, entry.lengths, strict=True))
                piece = np.fromfile(path, dtype, int(np.prod(entry.lengths)), offset=entry.offset)
                whole[index] += piece.reshape(entry.lengths).astype(whole.dtype)
                chosen.append(path.stem)
            yield f" (the replica of rank {chosen[0]})" if turn else "", whole


def compare(script: Sequence[str], ranks: int, launcher: list[str], tolerance: float | None, most_bytes: int) -> int:
    """Prints its finding. Returns 0 if the runs agree, 1 if they differ, and 2 if that could not be told."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder, np.errstate(all="ignore"):
        alone = _Run(Path(folder, "alone"), [], script, most_bytes)
        if alone.failure:
            return _say(f"on one rank the script fails, with {alone.failure}", 2)
        together = _Run(Path(folder, "together"), [*launcher, "-n", str(ranks)], script, most_bytes)
        compared, unmatched = 0, []
        for key, ((_, entry),) in alone.pieces.items():
            versions = list(together.versions(key)) if key in together.pieces else []
            if not versions:
                unmatched.append(entry)
                continue
            ((_, expected),), other = alone.versions(key), together.pieces[key][0][1]
            for replica, found in versions:
                if how := _difference(entry, other, expected, found, tolerance, f"{ranks} ranks{replica}"):
                    lines = f"{entry.source}: {entry.what} is the first to differ", f"of {other.operands}", how
                    return _say("\n  ".join(lines) + f"\n{compared} earlier value(s) agree", 1)
            compared += 1
    if together.failure:
        return _say(
            f"{compared} value(s) agree, and then on {ranks} ranks the script fails, with {together.failure}", 2
        )
    if not compared:
        return _say("the runs have no op in common, so nothing was compared", 2)
    notes = [f"all {compared} value(s) agree between 1 rank and {ranks}"]
    if alone.is_full or together.is_full:
        notes.append(f"the script was stopped after {size(most_bytes)} of values; --most-mib raises that")
    elif skipped := [entry for entry in unmatched if entry.what.isidentifier()]:
        notes.append(f"{len(skipped)} had no counterpart, the first {skipped[0].what} at {skipped[0].source}")
    return _say("\n".join(notes), 0)


def _difference(entry: Entry, other: Entry, expected: Array, found: Array, tolerance: float | None, ranks: str) -> str:
    if (entry.shape, entry.dtype) != (other.shape, other.dtype):
        return f"1 rank gives {entry.dtype}{entry.shape}, and {ranks} give {other.dtype}{other.shape}"
    differs = expected != found
    if is_float(dtype := as_dtype(entry.dtype)):
        tolerance = _TOLERANCES[dtype.itemsize] if tolerance is None else tolerance
        largest = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
        # A result that cancels to nothing still has the rounding of its operands.
        differs = ~np.isclose(found, expected, 0, tolerance * max(largest, entry.scale / 10), equal_nan=True)
    if not differs.any():
        return ""
    first = tuple(map(int, np.unravel_index(np.argmax(differs), np.shape(differs))))
    values = [f"{x[first]:.9g}" if is_float(dtype) else x[first] for x in (expected, found)]
    count = f"{np.count_nonzero(differs)} of {differs.size} element(s) differ"
    return f"{count}; at {list(first)}, 1 rank gives {values[0]}, and {ranks} give {values[1]}"


def _say(finding: str, status: int) -> int:
    print(*map(printable, finding.splitlines()), sep="\n")
    return status
