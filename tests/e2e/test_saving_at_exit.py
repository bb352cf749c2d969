"""Programs that end while a save with wait=False is under way."""

import numpy as np
import pytest
from support.helpers import slow
from support.launching import run_python

import shardwise as sw

PROGRAM = """
import os, sys, time, numpy as np, shardwise as sw
from shardwise._training.checkpoint import save
folder, fails, ending = sys.argv[1:]
rank, x = sw.get_rank(), sw.shard_tensor(np.arange(5), sw.init_mesh(x=-1), [sw.Shard(0)])
sw.save_state_dict({"x": x}, folder)

def late(*arguments, write=save.write_durably):
    time.sleep(0.2)
    if fails == "True":
        raise OSError(28, "the disk is full")
    return write(*arguments)

if rank == sw.get_world_size() - 1:
    save.write_durably = late
handle = sw.save_state_dict({"x": -x}, folder, wait=False)
exec(ending)
"""
FORK = "if os.fork() == 0: sys.exit()\nassert os.wait()[1] == 0"


def ended(folder, ranks, ending="", fails=False):
    """The job's result, and whether the second save has taken effect."""
    result = run_python("-c", PROGRAM, folder, fails, ending, ranks=ranks, warm=True, timeout=60)
    sw.load_state_dict(state := {"x": np.zeros(5, int)}, folder)
    assert abs(state["x"]).tolist() == [*range(5)]
    return result, state["x"][-1] < 0


@pytest.mark.parametrize("ending", ["", *slow("from mpi4py import MPI; MPI.Finalize()")])
def test_the_end_of_a_job_waits(tmp_path, mpi, ending):
    result, is_saved = ended(tmp_path, 3, ending)
    assert result.returncode == 0 and is_saved, result.stderr


@pytest.mark.slow
def test_an_exit_without_clean_up_waits_too(tmp_path):
    """The status is the launcher's affair, since MPI is not finalized."""
    assert ended(tmp_path, 2, "os._exit(0)")[1]


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("1 / 0", 1), (FORK, 0)], ids=["end", "error", "fork"])
def test_the_end_of_one_process_waits(tmp_path, ending, status):
    result, is_saved = ended(tmp_path, None, ending)
    assert result.returncode == status and is_saved, result.stderr


def test_a_failure_that_nothing_has_waited_for_fails_the_job(tmp_path, mpi):
    require_failure(*ended(tmp_path, 3, fails=True))


def test_it_fails_one_process_too(tmp_path):
    require_failure(*ended(tmp_path, None, fails=True))


def require_failure(result, is_saved):
    assert result.returncode == 1 and not is_saved, result.stderr
    assert "has failed on rank" in result.stderr and "OSError: [Errno 28] save_state_dict(" in result.stderr


@pytest.mark.slow
def test_a_wait_on_one_rank_alone_is_reported(tmp_path):
    result, _ = ended(tmp_path, 2, "if rank == 0: handle.wait()")
    assert result.returncode == 1 and "has exited" in result.stderr and "save_state_dict" in result.stderr
