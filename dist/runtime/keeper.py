"""The parent of each rank under `shardwise run`, which notes how the rank has ended.

A launcher's status cannot tell: MPICH's is 9 both for SIGKILL and for `sys.exit(9)`, and any launcher kills the ranks
that outlive the first. The notes are files in a folder for each attempt, which reaches across machines.

This file runs as a script, and must import nothing of Shardwise, which would join the job in the rank's place.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

STARTED = "started"  # exists once a rank has been started
STOP = "stop"  # holds the signal that SIGUSR1 stands for, since that is the one that every launcher passes on

_ENDING, _FINISHED = "ending", "finished"
_KEEPER = "_SHARDWISE_KEEPER"  # its process id and its folder, in the environment of the rank
_POLL_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
# Launchers signal a rank's whole process group, so the rank gets these without the keeper's help.
_OUTLIVED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


class Ending(NamedTuple):
    """How the first rank to fail has ended."""

    status: int  # as in `subprocess`: a signal is negative
    host: str


def first_ending(folder: Path) -> Ending | None:
    with contextlib.suppress(OSError, ValueError):
        status, host = (folder / _ENDING).read_text().split(" ", 1)
        return Ending(int(status), host)
    return None


def count_finished(folder: Path) -> int:
    """The number of ranks that have exited with status 0."""
    return len([*folder.glob(f"{_FINISHED}-*")])


def note_ending(status: int) -> None:
    """For a rank that is about to have its job ended. Without a keeper, it does nothing."""
    process, _, folder = os.environ.get(_KEEPER, "").partition(" ")
    if process == str(os.getppid()):  # a job that a rank has started inherits the variable
        _note(Path(folder), status)


def end_with_parent() -> None:
    with contextlib.suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _note(folder: Path, status: int) -> None:
    """Only the first note counts, since any later failure follows from that one."""
    with contextlib.suppress(OSError), (folder / _ENDING).open("x") as file:
        file.write(f"{status} {os.uname().nodename}")


def _keep(folder: Path, command: list[str]) -> NoReturn:
    launcher, awaited = os.getppid(), {*_OUTLIVED, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        (folder / STARTED).touch()
    except OSError as error:
        remedy = "start it in a folder that all machines share and may write to"
        sys.exit(f"shardwise run: {os.uname().nodename} cannot write to {str(folder)!r} ({error.strerror}); {remedy}")
    if (folder / STOP).read_text():  # a launcher drops a signal that comes before its ranks
        sys.exit(1)
    os.environ[_KEEPER] = f"{os.getpid()} {folder}"
    rank = os.fork() or _become(command)
    while not (ended := os.waitpid(rank, os.WNOHANG))[0]:
        received = signal.sigtimedwait(awaited, _POLL_SECONDS)
        if os.getppid() != launcher:
            _signal_group(signal.SIGKILL)
            sys.exit(1)
        if received and received.si_signo == signal.SIGUSR1:
            with contextlib.suppress(OSError, ValueError):
                os.kill(rank, int((folder / STOP).read_text()))
    if status := os.waitstatus_to_exitcode(ended[1]):
        _note(folder, status)
        _signal_group(signal.SIGTERM)  # what the rank has started would outlive the job
    else:
        with contextlib.suppress(OSError):
            (folder / f"{_FINISHED}-{os.urandom(8).hex()}").touch()
    _end_as(status)


def _become(command: list[str]) -> NoReturn:
    end_with_parent()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it reaches the rank too, before the signal that it stands for
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execv(command[0], command)


def _signal_group(number: int) -> None:
    if os.getpgrp() == os.getpid():  # any other group is the launcher's
        os.killpg(0, number)


def _end_as(status: int) -> NoReturn:
    """So that the launcher acts and reports as if the rank were its own child."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the keeper's core would replace the rank's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), sys.argv[2:])
