"""Starting a job that ends with this process, and a command that starts itself again on several ranks."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from shardwise._debug.scripts import search_path
from shardwise.dist.runtime.keeper import end_with_parent

IS_LAUNCHED = "_SHARDWISE_LAUNCHED"  # in the environment of the ranks
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def start(command: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """A launcher in a session of its own, so that Ctrl-C reaches it only by way of this process."""
    return subprocess.Popen(
        command,
        env={**os.environ, "PATH": search_path(), **variables},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=end_with_parent,
    )


def run_on_ranks(launcher: Sequence[str], ranks: int, argv: Sequence[str], can_save: Callable[[], bool]) -> int:
    """The exit status of `shardwise *argv` as a job.

    If the job `can_save()`, a signal to stop reaches its ranks as SIGUSR1: every launcher passes that on, whereas
    Open MPI's follows SIGTERM with SIGKILL at once. Otherwise, and at a second Ctrl-C, the job ends there and then.
    """
    command = [*launcher, "-n", str(ranks), sys.executable, "-P", "-m", "shardwise", *argv]
    received: list[int] = []
    job = start(command, {IS_LAUNCHED: "1"})

    def stop(number: int, frame: object) -> None:
        if not can_save() or (number == signal.SIGINT and received):
            job.kill()  # a launcher's ranks end with it
        elif not received:
            job.send_signal(signal.SIGUSR1)
        received.append(number)

    for number in STOPS:
        signal.signal(number, stop)
    status = job.wait()
    return status if status >= 0 else 128 + (received[-1] if received else -status)
