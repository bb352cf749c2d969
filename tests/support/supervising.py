"""Running tests so that each gets a verdict, though others fail, crash or hang, on any number of ranks.

A job ends at its first failure, which may have left ranks waiting or the GPU unusable. A new job takes the rest.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from support.launching import ROOT

GOOD = ("passed", "skipped")
SECONDS_TO_START = 120
PYTEST = [sys.executable, "-m", "pytest", "--quiet"]


class Verdict(NamedTuple):
    test: str
    outcome: str  # passed, skipped, failed, crashed, hung or unfinished
    text: str = ""


@dataclass
class Limits:
    deadline: float  # by `time.monotonic`
    patience: float  # the seconds that one test may take

    @property
    def is_over(self):
        return time.monotonic() >= self.deadline


def collect(paths, keywords, limits):
    """The tests' ids, and a verdict on whatever could not be collected."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*PYTEST, "--collect-only", "--disable-warnings", "-k", keywords, *paths]
        ending, log = _supervise(command, Path(folder), limits)
    tests = [line for line in log.splitlines() if re.match(r"\S+\.py::", line)]
    found_none = 5  # pytest's exit status
    if ending in (0, found_none):
        return tests, []
    outcome = ending if ending in ("hung", "unfinished") else "failed"
    return tests, [Verdict(f"collecting {' '.join(paths)}", outcome, log)]


def verdicts(tests, ranks, limits):
    """Yields one for each test, in order, and one for a job that passes its tests and then ends badly."""
    launcher = [] if ranks == 1 else [shutil.which("mpiexec", path=_environment()["PATH"]), "-n", str(ranks)]
    # Shortly before a test is given up, its log gets the stack of each thread.
    options = ["-p", "support.journal", "-x", "--tb=short", "-o", f"faulthandler_timeout={0.8 * limits.patience}"]
    while tests and not limits.is_over:
        with tempfile.TemporaryDirectory() as folder:
            ending, log = _supervise([*launcher, *PYTEST, *options, *tests], Path(folder), limits)
            journals = [_read(Path(folder, f"{rank}.jsonl")) for rank in range(ranks)]
        while tests:
            verdict, tests = _judge(tests[0], journals, ending, log), tests[1:]
            yield verdict
            if verdict.outcome not in GOOD:
                break
        else:
            if ending not in (0, "unfinished"):
                yield _cut_short(f"the exit after {verdict.test}", ending, log)
    yield from (Verdict(test, "unfinished") for test in tests)


def _judge(test, journals, ending, log):
    entries = [journal.get(test, Verdict(test, "started")) for journal in journals]
    if failures := [f"rank {rank}:\n{entry.text}" for rank, entry in enumerate(entries) if entry.outcome == "failed"]:
        return Verdict(test, "failed", "\n".join(failures))
    return entries[0] if all(entry.outcome in GOOD for entry in entries) else _cut_short(test, ending, log)


def _cut_short(test, ending, log):
    if ending == "unfinished":
        return Verdict(test, ending)
    if ending == "hung":
        return Verdict(test, ending, log[-20_000:])
    return Verdict(test, "crashed", f"{log[-20_000:]}\nthe job ended with status {ending}")


def _read(journal):
    """The last entry for each test. A line that a crash cut short does not count."""
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    return {entry[0]: Verdict(*entry) for entry in map(json.loads, lines)}


def _supervise(command, folder, limits):
    """The exit status, or "hung" or "unfinished" if the job had to be ended; and its output."""
    environment = _environment() | {"TEST_JOURNAL": str(folder)}
    with (folder / "log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        job = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
    try:
        ending = _wait(job, folder, limits)
    finally:
        for request in (signal.SIGTERM, signal.SIGKILL):  # the first lets mpiexec end its ranks
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(job.pid, request)
                job.wait(3)
    return ending, (folder / "log").read_text(errors="replace")


def _wait(job, folder, limits):
    noted, give_up = 0, time.monotonic() + SECONDS_TO_START
    while job.poll() is None:
        if (size := sum(journal.stat().st_size for journal in folder.glob("*.jsonl"))) > noted:
            noted, give_up = size, time.monotonic() + limits.patience
        if limits.is_over:
            return "unfinished"
        if time.monotonic() > give_up:
            return "hung"
        time.sleep(0.1)
    return job.returncode


def _environment():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # The pytest plugins that a machine happens to have are no part of these tests.
    return os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
