"""How a job starts: which processes join it, ranks that never do, and the sharing of cores."""

import os
import re
import signal
import time

import pytest
from support.helpers import slow
from support.launching import run_python, started, succeeds

from shardwise.dist.runtime import cores, launchers

SIZE = "import shardwise as sw; print(sw.get_world_size())"
OWN_RANK = "import os, sys, time\nrank = int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK'])\n"
TORCHRUN = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
HYDRA = {"PMI_SIZE": "2", "PMI_RANK": "0", "MPI_LOCALNRANKS": "2"}
ONE_TASK = {"SLURM_STEP_NUM_TASKS": "1"}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ({}, False),
        ({"PMI_SIZE": "1", "PMI_RANK": "0", "SLURM_STEP_NUM_TASKS": "4"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),
        (ONE_TASK | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}, False),
        (TORCHRUN | {"WORLD_SIZE": "1"}, False),
        ({"WORLD_SIZE": "8"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        (ONE_TASK | HYDRA, True),
        (ONE_TASK | {"PMI_PORT": "node:1", "PMI_ID": "0", "MPI_LOCALNRANKS": "1"}, True),
        (ONE_TASK | {"PMI_SIZE": "1", "PMI_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "0"}, True),
        (ONE_TASK | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "prterun-node-1@1"}, True),
        (ONE_TASK | {"PALS_RANKID": "0"}, True),
        (HYDRA | {"WORLD_SIZE": "2", "RANK": "0"}, True),
    ],
)
def test_who_joins_a_job(environment, variables, joins):
    environment(variables)
    assert launchers.is_rank() == joins


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN,
        TORCHRUN | ONE_TASK,
        TORCHRUN | {"SLURM_STEP_NUM_TASKS": "2"},
        TORCHRUN | HYDRA,
        {"WORLD_SIZE": "2", "RANK": "1", "PMI_SIZE": "1"},
        {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ID": "0"},
        {"HOROVOD_SIZE": "2", "HOROVOD_RANK": "0"},
    ],
)
def test_a_launcher_that_is_not_mpi_s_is_refused(environment, variables):
    environment(variables)
    with pytest.raises(RuntimeError, match="mpiexec -n 2 python"):
        launchers.is_rank()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "Open MPI's launcher started .* use the mpiexec of"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "launcher started 2 ranks .* use the mpiexec of .* --mpi"),
        (TORCHRUN, "torchrun .*mpiexec -n 2"),
    ],
    ids=["Open MPI", "srun", "torchrun"],
)
def test_separate_jobs_are_refused_on_import(variables, message):
    result = run_python("-c", SIZE, env=variables, timeout=60)
    assert result.returncode and not result.stdout and re.search(message, result.stderr), result.stderr


def test_mpiexec_within_a_step_of_one_task():
    assert succeeds("-c", SIZE, ranks=2, flags=["-pmi-port"], env=ONE_TASK, timeout=60).stdout.count("2") == 2


def test_a_rank_s_descendants_are_no_part_of_the_job(mpi):
    program = f"""
import os, subprocess, sys, shardwise as sw
if sw.get_rank() == 1:
    subprocess.run(["sh", "-c", '"$0" -c "$1" | cat', sys.executable, {SIZE!r}], check=True)
    if os.fork() == 0:
        try:
            sw.barrier()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
sw.barrier()
"""
    grandchild, forked = succeeds("-c", program, ranks=2, timeout=60).stdout.splitlines()
    assert grandchild == "1" and "a rank has forked" in forked


def test_a_rank_may_launch_a_job_of_its_own():
    program = f"""
import subprocess, sys, shardwise as sw
if sw.get_rank() == 0:
    subprocess.run(["mpiexec", "-n", "2", sys.executable, "-c", {SIZE!r}], stdin=subprocess.DEVNULL, check=True)
"""
    assert succeeds("-c", program, ranks=2, timeout=60).stdout.count("2") == 2


@pytest.mark.parametrize("leaving", ["sys.exit(0)", *slow("raise KeyError")])
def test_a_rank_exits_before_the_import(mpi, leaving):
    result = run_python("-c", f"{OWN_RANK}if rank == 1: {leaving}\n{SIZE}", ranks=3, timeout=60)
    # The launcher may report the ranks that it has killed instead.
    assert result.returncode in (1, mpi.killed) and "3" not in result.stdout.splitlines()
    if mpi.name == "openmpi" and leaving == "raise KeyError":  # its launcher sees to a rank that has failed
        assert "KeyError" in result.stderr
    else:
        assert "rank 1 exited without importing Shardwise" in result.stderr, result.stderr


@pytest.mark.slow
def test_the_ranks_of_other_machines_end_too():
    two_machines = ["-launcher", "fork", "-hosts", "localhost:2,127.0.0.1:1"]
    program, no_limit = f"{OWN_RANK}if rank == 1: sys.exit()\n{SIZE}", {"MPIEXEC_TIMEOUT": "-1"}
    result = run_python("-c", program, ranks=3, flags=two_machines, env=no_limit, timeout=60)
    assert result.returncode and re.search("1 of the 2 ranks on .* exited without", result.stderr)


@pytest.mark.slow
def test_a_rank_is_stuck_before_the_import(mpi):
    program = f"{OWN_RANK}if rank == 1: time.sleep(99)\n{SIZE}"
    result = run_python("-c", program, ranks=2, timeout=60, env={"SHARDWISE_TIMEOUT": "12"})
    notice, report, remedy = result.stderr.splitlines()[:3]
    assert re.match(r"shardwise: rank 0 has waited 1\d s for all ranks to import Shardwise", notice)
    assert result.returncode and "which ends the job" in report and "SHARDWISE_TIMEOUT" in remedy


def test_ctrl_c_while_waiting_for_a_rank_to_import():
    program = f"""{OWN_RANK}
if rank == 1: time.sleep(99)
import threading
def tell():
    while not any(thread.name == "shardwise-start" for thread in threading.enumerate()): time.sleep(0.01)
    print(os.getpid(), flush=True)
threading.Thread(target=tell).start()
import shardwise
"""
    with started("-c", program, ranks=2, timeout=60) as process:
        waiting = int(process.stdout.readline())
        time.sleep(0.5)
        os.kill(waiting, signal.SIGINT)
        assert process.wait(timeout=50)


def test_mpi4py_s_settings_hold(mpi):
    program = """
import shardwise as sw
from concurrent.futures import ThreadPoolExecutor
from mpi4py import MPI
assert MPI.Query_thread() == MPI.THREAD_FUNNELED and MPI.COMM_WORLD.Get_errhandler() == MPI.ERRORS_RETURN
assert "thread 'pool_0' cannot run a collective" in str(ThreadPoolExecutor(1, "pool").submit(sw.barrier).exception())
sw.barrier()
"""
    succeeds("-c", program, ranks=2, timeout=60, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})


@pytest.mark.parametrize(
    ("binding", "yields"),
    [(["-bind-to", "user:{0},{1}"], False), (["sh", "-c", 'taskset -c {0} "$@"; exit', "sh"], True)],
    ids=["a core each", "one core for both"],
)
def test_mpich_yields_only_if_ranks_outnumber_their_cores(binding, yields):
    if len(usable := sorted(cores.usable_cores())) < 2:
        pytest.skip("needs two cores")
    program = f"""
import os, shardwise
assert len(os.sched_getaffinity(0)) == 1 and ("MPIR_CVAR_ENABLE_HEAVY_YIELD" in os.environ) == {yields}
"""
    succeeds("-c", program, ranks=2, timeout=60, flags=[flag.format(*usable) for flag in binding])


def test_ranks_share_the_cores_despite_another_library_s_variable(monkeypatch):
    if len(cores.usable_cores()) < 2:
        pytest.skip("needs two cores")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    program = """
import os, shardwise, threadpoolctl
threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
assert threads == {len(os.sched_getaffinity(0)) // 2}, threads
"""
    succeeds("-c", program, ranks=2, timeout=60, env={"BLIS_NUM_THREADS": "64"})


@pytest.mark.parametrize(
    ("library", "layer", "name", "value", "is_obeyed"),
    [
        ("openblas", "pthreads", "OPENBLAS_NUM_THREADS", "4", True),
        ("openblas", "pthreads", "OMP_NUM_THREADS", "64", True),
        ("openblas", "pthreads", "MKL_NUM_THREADS", "4", False),
        ("openblas", "pthreads", "OMP_NUM_THREADS", "", False),
        ("openblas", "pthreads", "OMP_NUM_THREADS", "0", False),
        ("openblas", "pthreads", "OMP_NUM_THREADS", "1", False),
        ("openblas", "openmp", "OPENBLAS_NUM_THREADS", "4", False),
        ("mkl", "intel", "MKL_NUM_THREADS", "4", True),
        ("mkl", "intel", "OPENBLAS_NUM_THREADS", "4", False),
        ("openmp", None, "OMP_NUM_THREADS", "4,2", True),
    ],
)
def test_which_variable_a_library_of_four_threads_has_obeyed(environment, library, layer, name, value, is_obeyed):
    environment({name: value})
    described = {"internal_api": library, "threading_layer": layer, "num_threads": 4}
    assert cores.obeyed_variable(described) == (name if is_obeyed else None)
