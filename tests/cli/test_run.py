"""`shardwise run` starts a job again after a kill, and after nothing else."""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.launching import run_python, started

from shardwise._cli import job, restarting
from shardwise._cli.main import main

pytestmark = pytest.mark.slow

# Each attempt runs the next of the script's arguments on its last rank. Few import Shardwise, which takes time.
SCRIPT = """
import ctypes, os, signal, subprocess, sys, time
from pathlib import Path
{start}
prefix = "PMI_" if "PMI_SIZE" in os.environ else "OMPI_COMM_WORLD_"
rank, size = int(os.environ[prefix + "RANK"]), int(os.environ[prefix + "SIZE"])

def wait():
    helper = subprocess.Popen(["sleep", "60"])
    with open("processes", "a") as processes:
        print(os.getpid(), os.getppid(), helper.pid, file=processes)
    return helper

if rank == size - 1:
    with open("sizes", "a") as sizes:
        print(size, file=sizes)
    exec(sys.argv[len(Path("sizes").read_text().split())])
{end}
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def arguments(mpi, folder, flags, *attempts, joins=False):
    start, end = ("import shardwise as sw", "sw.StopSignal().received()") if joins else ("", "")
    (folder / "job.py").write_text(SCRIPT.format(start=start, end=end))
    return "-m", "shardwise", "run", "--launcher", mpi.mpiexec, *flags.split(), "job.py", *attempts


def run(mpi, folder, *words, **options):
    """The result, and the number of ranks in each attempt."""
    result = run_python(*arguments(mpi, folder, *words, **options), cwd=folder, timeout=60)
    assert not list(folder.glob(".shardwise*"))
    return result, [*map(int, (folder / "sizes").read_text().split())]


def within_seconds(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes(folder):
    return [*map(int, (folder / "processes").read_text().split())] if (folder / "processes").exists() else []


def is_gone(process):
    try:
        return "State:\tZ" in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return True


@contextmanager
def waiting(mpi, folder, code):
    """A job whose rank has called `wait()`. Nothing of it may be left afterwards."""
    with started(*arguments(mpi, folder, "-n 1", code, "pass"), cwd=folder, timeout=60) as command:
        within_seconds(lambda: processes(folder))
        yield command
        within_seconds(lambda: all(map(is_gone, processes(folder))))


def test_it_restarts_on_fewer_ranks_after_a_kill_but_not_after_an_exception(mpi, tmp_path):
    result, sizes = run(mpi, tmp_path, "-n 3 --min-ranks 2", KILL, "1 / 0", "pass", joins=True)
    assert (result.returncode, sizes) == (1, [3, 2]), result.stderr
    assert "killed by SIGKILL; restart 1 of 3, on 2 rank(s)" in result.stderr and "ZeroDivisionError" in result.stderr


def test_it_gives_up_when_the_restarts_are_spent(mpi, tmp_path):
    keeper_too = "os.killpg(0, signal.SIGKILL)"
    flags = "-n 5 --restarts 2 --min-ranks 2 --shrink-by 2"
    result, sizes = run(mpi, tmp_path, flags, keeper_too, KILL, "ctypes.string_at(0)", "pass")
    assert (result.returncode, sizes) == (128 + signal.SIGSEGV, [5, 3, 3]), result.stderr
    assert "killed by SIGSEGV; giving up after 2 restart(s)" in result.stderr


def test_an_exit_status_that_a_launcher_gives_for_a_kill_is_no_kill(mpi, tmp_path):
    result, sizes = run(mpi, tmp_path, "-n 2", f"wait(); {KILL}", f"sys.exit({mpi.killed:d})", "pass")
    assert (result.returncode, sizes) == (mpi.killed, [2, 2]), result.stderr
    within_seconds(lambda: all(map(is_gone, processes(tmp_path))))


def test_sigterm_leaves_the_ranks_time_to_save(mpi, tmp_path):
    save = "lambda *_: (time.sleep(1.5), Path('saved').touch(), helper.kill(), sys.exit())"
    with waiting(mpi, tmp_path, f"signal.signal(signal.SIGTERM, {save}); helper = wait(); time.sleep(60)") as command:
        command.terminate()
        assert command.wait(30) == 0 and (tmp_path / "saved").exists()


def test_a_kill_after_ctrl_c_is_not_restarted(mpi, tmp_path):
    die = f"lambda *_: (Path('interrupted').touch(), {KILL})"
    with waiting(mpi, tmp_path, f"signal.signal(signal.SIGINT, {die}); wait(); time.sleep(60)") as command:
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == 130 and (tmp_path / "interrupted").exists()
    assert (tmp_path / "sizes").read_text() == "1\n"


def test_the_ranks_end_when_the_command_is_killed(mpi, tmp_path):
    with waiting(mpi, tmp_path, "wait(); time.sleep(60)") as command:
        os.kill(command.pid, signal.SIGKILL)


def test_it_shrinks_until_the_launcher_has_room(mpi, tmp_path):
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\n[ -e sizes ] && [ "$2" -gt 1 ] && exit 1\nexec {mpi.mpiexec} "$@"\n')
    launcher.chmod(0o755)
    result, sizes = run(mpi._replace(mpiexec=str(launcher)), tmp_path, "-n 3 --restarts 1 --min-ranks 1", KILL, "pass")
    assert (result.returncode, sizes) == (0, [3, 1]), result.stderr


def test_a_launcher_that_reports_success_for_a_lost_rank_is_not_believed(mpi, tmp_path):
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\n{mpi.mpiexec} "$@"\nexit 0\n')
    launcher.chmod(0o755)
    result, sizes = run(mpi._replace(mpiexec=str(launcher)), tmp_path, "-n 1", "os.killpg(0, signal.SIGKILL)", "pass")
    assert (result.returncode, sizes) == (0, [1, 1]), result.stderr


def test_a_signal_while_the_launcher_starts_is_not_lost(tmp_path, monkeypatch):
    handlers, start = {}, job.start

    def signalled(*arguments):
        handlers[signal.SIGTERM](signal.SIGTERM, None)
        return start(*arguments)

    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(job, "start", signalled)
    attempts = restarting._Attempts(["sh", "-c", 'shift 2; "$@"', "launcher"], ["-c", "pass"], tmp_path)
    assert attempts.run(1).status == 128 + signal.SIGTERM


def test_a_minimum_above_the_ranks_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["run", "-n", "2", "--min-ranks", "3", __file__])
    assert "--min-ranks is 3, but -n is only 2" in capsys.readouterr().err
