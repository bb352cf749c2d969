"""`shardwise run`: a script as a job that starts again after a rank has been killed."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardwise._cli import flags, job
from shardwise._debug.scripts import launcher
from shardwise.dist.runtime import keeper

# Any other signal is somebody's request that the job should end.
_KILLS = {signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
# A launcher's statuses when it or a keeper has been killed, or a machine lost. Open MPI ends with 14 when a rank finds
# a peer gone, and may end with 0 when a daemon is.
_LOSSES = {-signal.SIGKILL, signal.SIGKILL, 128 + signal.SIGKILL, 255, 14, 0}


class _Outcome(NamedTuple):
    status: int
    loss: str | None = None  # what has happened, if the job deserves another attempt
    has_started: bool = True


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", dest="ranks", type=flags.ranks, required=True, metavar="N", help="the number of ranks")
    add("--restarts", type=flags.whole, default=3, metavar="K", help="start again at most K times (default: 3)")
    add("--min-ranks", type=flags.ranks, metavar="M", help="restart on fewer ranks each time, down to M (default: N)")
    add("--shrink-by", type=flags.ranks, default=1, metavar="RANKS", help="how many fewer each time (default: 1)")
    add("--launcher", metavar="COMMAND", help="what takes -n and starts a job (default: mpiexec)")
    add("script", type=flags.script, help="a Python file, which resumes from its own checkpoint")
    add("options", nargs=argparse.REMAINDER, help="for the script").required = False


def run(arguments: Namespace, parser: ArgumentParser) -> int:
    fewest = arguments.min_ranks or arguments.ranks
    if fewest > arguments.ranks:
        parser.error(f"--min-ranks is {fewest}, but -n is only {arguments.ranks}; lower --min-ranks")
    try:
        command = launcher(arguments.launcher)
    except ValueError as error:
        parser.error(str(error))
    # The working folder is the one that other machines are sure to have, if it takes files at all.
    place = os.getcwd() if os.access(".", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".shardwise-run-", dir=place, ignore_cleanup_errors=True) as notes:
        attempts = _Attempts(command, [arguments.script, *arguments.options], Path(notes))
        return _restart(attempts, range(arguments.ranks, fewest - 1, -arguments.shrink_by), arguments.restarts)


class _Attempts:
    """Runs the job as often as it is asked to, and passes this process's signals on to the ranks."""

    def __init__(self, launcher: Sequence[str], script: Sequence[str], notes: Path) -> None:
        self._launcher, self._script, self._notes, self._folder = launcher, script, notes, notes
        self._job: subprocess.Popen[bytes] | None = None
        self._received: int | None = None
        for number in job.STOPS:
            signal.signal(number, self._pass_on)

    def run(self, ranks: int) -> _Outcome:
        self._folder = Path(tempfile.mkdtemp(dir=self._notes))
        (self._folder / keeper.STOP).touch()  # NFS would remember that it was missing
        if self._received:
            return _Outcome(128 + self._received)
        rank = [sys.executable, "-I", "-S", keeper.__file__, str(self._folder), sys.executable, *self._script]
        # Without the variable, srun would leave the other ranks waiting for a killed one.
        self._job = job.start([*self._launcher, "-n", str(ranks), *rank], {"SLURM_KILL_BAD_EXIT": "1"})
        return self._judge(self._job.wait(), ranks)

    def _judge(self, status: int, ranks: int) -> _Outcome:
        ending = keeper.first_ending(self._folder)
        if status == 0 and keeper.count_finished(self._folder) >= ranks:
            return _Outcome(0)
        if self._received:
            return _Outcome(ending.status if ending and ending.status > 0 else 128 + self._received)
        # Open MPI answers the loss of a keeper, which leaves no note, by sending SIGTERM to the other ranks.
        if ending is not None and not (ending.status == -signal.SIGTERM and status in (0, 128 + signal.SIGKILL)):
            loss = None
            if -ending.status in _KILLS:
                loss = f"a rank on {ending.host} was killed by {signal.Signals(-ending.status).name}"
            return _Outcome(_as_in_a_shell(ending.status), loss)
        if not (self._folder / keeper.STARTED).exists():
            return _Outcome(_as_in_a_shell(status) or 1, has_started=False)
        loss = f"the launcher lost its ranks, and ended with status {status}" if status in _LOSSES else None
        return _Outcome(_as_in_a_shell(status) or 1, loss)

    def _pass_on(self, number: int, frame: object) -> None:
        is_impatient = number == signal.SIGINT and self._received is not None
        self._received = number
        if not is_impatient:  # also with no job yet, since its launcher may be starting
            (self._folder / keeper.STOP).write_text("0" if number == signal.SIGUSR1 else str(number))
        if self._job is None:
            return
        if is_impatient:
            self._job.kill()  # the keepers then end their ranks
        else:
            self._job.send_signal(signal.SIGUSR1)


def _restart(attempts: _Attempts, sizes: range, most: int) -> int:
    restarts = 0
    while True:
        outcome, fewer = attempts.run(sizes[0]), sizes[1:] or sizes
        if not outcome.has_started and restarts and len(sizes) > 1:  # a lost machine may have had several ranks
            _say(f"the launcher could not start {sizes[0]} ranks; trying {fewer[0]}")
        elif outcome.loss is None:
            return outcome.status
        elif restarts == most:
            _say(f"{outcome.loss}; giving up after {most} restart(s), which is all that --restarts allows")
            return outcome.status
        else:
            restarts += 1
            _say(f"{outcome.loss}; restart {restarts} of {most}, on {fewer[0]} rank(s)")
        sizes = fewer


def _as_in_a_shell(status: int) -> int:
    return status if status >= 0 else 128 - status


def _say(message: str) -> None:
    print(f"shardwise run: {message}", file=sys.stderr, flush=True)
