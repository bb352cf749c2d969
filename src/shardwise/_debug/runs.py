"""A recorded run of a script, and its ranks' shards put together again."""

import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._debug.recording import Entry
from shardwise._debug.scripts import search_path
from shardwise._debug.tables import printable
from shardwise.core.tensor.dtypes import as_dtype, is_float
from shardwise.dist.layout.tiling import Array

_SHOWN_OF_A_FAILURE = 4000
_RECORD = "import sys; from shardwise._debug.recording import record; record(*sys.argv[1:])"


class Run:
    def __init__(self, folder: Path, launcher: list[str], script: Sequence[str], most_bytes: int) -> None:
        folder.mkdir()
        command = [*launcher, sys.executable, "-c", _RECORD, str(folder), str(most_bytes), *script]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        errors = ""
        with subprocess.Popen(command, env=os.environ | {"PATH": search_path()}, errors="replace", **streams) as job:
            try:
                for line in job.stderr or ():
                    errors = (errors + line)[-_SHOWN_OF_A_FAILURE:]
                    if notice := re.search(r"shardwise: rank \d+ has waited.*", line):
                        print(printable(notice[0]), file=sys.stderr, flush=True)
            except BaseException:
                job.terminate()  # which a launcher passes on
                raise
        self.is_full = (folder / "full").exists()
        self.failure = f"status {job.returncode}:\n{errors.rstrip()}" if job.returncode and not self.is_full else ""
        self.shards: dict[str, list[tuple[Path, Entry]]] = {}
        for index in sorted(folder.glob("*.index"), key=lambda path: int(path.stem)):
            for line in index.read_text().split("\n")[:-1]:  # an abort may have cut the last one short
                entry = Entry(*json.loads(line))
                self.shards.setdefault(entry.key, []).append((index.with_suffix(".values"), entry))

    def versions(self, key: str) -> Iterator[tuple[str, Array]]:
        """The global value, once for each replica, with the rank that sets it apart. Nothing, if shards are missing."""
        first = self.shards[key][0][1]
        replicas: dict[Any, list[tuple[Path, Entry]]] = {}
        for path, entry in self.shards[key]:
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

    def is_local_work(self, key: str) -> bool:
        """Whether it has no mesh and differs between ranks, as a shard does before `dtensor_from_local`."""
        entries = [entry for _, entry in self.shards[key]]
        if entries[0].is_placed:
            return False
        contents = {values.tobytes() for _, values in self.versions(key)}
        return len(contents) > 1 or any(entry.shape != entries[0].shape for entry in entries)

    def lacking_in(self, other: "Run", before: str | None = None) -> list[Entry]:
        """The calls that only this run has, up to that of the key `before`."""
        keys = itertools.takewhile(lambda key: key != before, self.shards)
        entries = (self.shards[key][0][1] for key in keys if key not in other.shards)
        return [entry for entry in entries if entry.what.isidentifier()]
