"""The batch scripts of docs/cluster.md, under Slurm on two nodes. `make test-cluster` runs this in `with_slurm.sh`."""

import contextlib
import json
import os
import re
import signal
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
from support.launching import OPEN_MPI, ROOT, started

BLOCKS = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs" / "cluster.md").read_text())
WITH_SRUN = next(block for block in BLOCKS if block.startswith("#!/bin/bash"))
WITH_RUN = "".join(WITH_SRUN.splitlines(True)[:-4]) + next(block for block in BLOCKS if block.startswith("trap"))
SRUN = {"openmpi": "srun --mpi=pmix", "mpich": "srun --mpi=pmi2"}
TINY = ["--size", "tiny", "--log", "log"]

# What a cluster's `module load` would set. The nodes' cores are not real, so ranks must neither bind nor spin.
MODULES = f"""
module() {{
    export OMP_NUM_THREADS=1
    case $2 in
    openmpi)
        export PATH={OPEN_MPI}/bin:$PATH MPI4PY_LIBMPI={OPEN_MPI}/lib/libmpi.so.40
        export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1
        export PRTE_MCA_hwloc_default_binding_policy=none PMIX_MCA_psec=native;;
    mpich)
        export PATH={sys.prefix}/bin:$PATH MPI4PY_LIBMPI={sys.prefix}/lib/libmpi.so.12
        export MPIR_CVAR_ENABLE_HEAVY_YIELD=1;;
    esac
}}
"""
WHERE = """
import socket
import shardwise as sw
from shardwise.dist.runtime.world import current_transport

transport = current_transport.get()
with open(f"rank{sw.get_rank()}", "w") as file:
    print(socket.gethostname(), *transport.neighbours, transport.overlaps, file=file)
"""


class Login:
    """A user's home folder, with the environment that the page has them install."""

    def __init__(self, home, library):
        self.home, self.library = home, library
        venv.create(home / "venv", symlinks=True)
        packages = next(home.glob("venv/lib/*/site-packages"))
        (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
        (home / "venv/bin/shardwise").write_text('#!/bin/sh\nexec ~/venv/bin/python -P -m shardwise "$@"\n')
        (home / "venv/bin/shardwise").chmod(0o755)
        (home / "modules").write_text(MODULES)
        (home / "examples").symlink_to(ROOT / "examples")
        (home / "corpus.txt").symlink_to(ROOT / "examples" / "rhyme.txt")

    def __call__(self, *command):
        user = {"HOME": str(self.home), "USER": "root", "BASH_ENV": str(self.home / "modules")}
        result = subprocess.run(
            command, cwd=self.home, env=os.environ | user, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stdout + result.stderr + self.output()
        return result.stdout.strip()

    def submit(self, script, *arguments):
        script = script.replace("openmpi", self.library).replace(SRUN["openmpi"], SRUN[self.library])
        (self.home / "job.sh").write_text(script)
        return self("sbatch", "--parsable", "job.sh", *arguments)

    def output(self):
        return "".join(path.read_text(errors="replace") for path in self.home.glob("slurm-*.out"))

    def await_(self, condition, seconds=240):
        deadline, is_queued = time.monotonic() + seconds, True
        while not (found := condition()):
            assert time.monotonic() < deadline and is_queued, self.output()[-6000:]
            is_queued = self("squeue", "--noheader")
            time.sleep(0.5)
        return found

    def end(self):
        self("scancel", "--partition=all", "--quiet")
        while self("squeue", "--noheader"):
            time.sleep(0.5)


@pytest.fixture(params=SRUN)
def login(request, tmp_path):
    login = Login(tmp_path, request.param)
    yield login
    login.end()


def entries(folder):
    log = folder / "log"
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def assert_as_one_process(login, steps):
    """The job's first steps, each taken once, have the losses of one process that is never stopped."""
    found, alone = entries(login.home)[:steps], login.home / "alone"
    alone.mkdir()
    script = ROOT / "examples" / "train_moe.py"
    with started(script, "--data", login.home / "corpus.txt", "--steps", 100000, *TINY, cwd=alone):
        login.await_(lambda: len(entries(alone)) >= steps)
    assert [entry["step"] for entry in found] == [*range(1, steps + 1)]
    expected = [entry["loss"] for entry in entries(alone)[:steps]]
    assert [entry["loss"] for entry in found] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("launcher", [SRUN["openmpi"], "mpiexec"], ids=["srun", "mpiexec"])
def test_the_ranks_are_on_two_machines(login, launcher):
    (login.home / "where.py").write_text(WHERE)
    doctor = f'~/venv/bin/shardwise doctor --launcher "{launcher}"'
    login.submit(f"{WITH_SRUN.split('trap')[0]}{launcher} ~/venv/bin/python where.py && {doctor} && echo well\n")
    login.await_(lambda: login.output().endswith("well\n"))
    places = [(login.home / f"rank{rank}").read_text() for rank in range(4)]
    assert places == ["node1 0 1 True\n"] * 2 + ["node2 2 3 True\n"] * 2


@pytest.mark.parametrize("script", [WITH_SRUN, WITH_RUN], ids=["srun", "mpiexec"])
def test_a_job_saves_at_its_time_limit_and_resumes_when_requeued(login, script):
    job = login.submit(script, *TINY, "--save-every", "100000")
    login.await_(lambda: entries(login.home))
    # Slurm looks at the limits twice a minute, and will find this job within 120 s of its own.
    login("scontrol", "update", f"JobId={job}", "EndTime=now+100")
    step = int(login.await_(lambda: re.search(r"stopped and saved after step (\d+)", login.output()))[1])
    login.await_(lambda: login("squeue", "--noheader", "--states=pending"))
    login("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    login.await_(lambda: len(entries(login.home)) >= step + 20)
    assert login.output().count("starts afresh") == 1 and "Restarts=1" in login("scontrol", "show", "job", job)
    assert_as_one_process(login, step + 20)


def processes_on_node2(variable):
    """Those with this in their environment. The login node sees the nodes' processes, and none outside the cluster."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "ns/net").samefile("/run/netns/node2") and variable in (process / "environ").read_bytes():
                found.append(int(process.name))
    return found


@pytest.mark.parametrize("launcher", [SRUN["openmpi"], "mpiexec"], ids=["srun", "mpiexec"])
def test_a_job_outlives_a_rank_and_then_all_its_processes_on_a_node(login, launcher):
    login.submit(WITH_RUN.replace("--launcher mpiexec", f'--launcher "{launcher}"'), *TINY, "--save-every", "10")
    login.await_(lambda: len(entries(login.home)) > 15)
    os.kill(processes_on_node2(b"_SHARDWISE_KEEPER=")[0], signal.SIGKILL)
    login.await_(lambda: "a rank on node2 was killed by SIGKILL; restart 1" in login.output())
    steps = len(entries(login.home))
    login.await_(lambda: len(entries(login.home)) > steps)
    for process in processes_on_node2(b"SLURM_JOB_ID="):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    login.await_(lambda: "restart 2" in login.output(), seconds=90)
    steps = len(entries(login.home)) + 20
    login.await_(lambda: len(entries(login.home)) >= steps)
    assert login.output().count("starts afresh") == 1
    assert_as_one_process(login, steps)
