"""`shardwise doctor`."""

import json
import re

import pytest
from support.launching import run_python


def doctor(*options, **env):
    result = run_python("-m", "shardwise", "doctor", *options, env=env)
    lines = (re.fullmatch(r"(ok|FAILED) +(.{14})(.*)", line).groups() for line in result.stdout.splitlines())
    return result.returncode, {name.strip(): f"{verdict} {finding}" for verdict, name, finding in lines}


def test_a_sound_installation():
    status, parts = doctor(OMP_NUM_THREADS="1")
    assert status == 0, parts
    assert [*parts] == [
        "versions",
        "MPI",
        "launcher",
        "BLAS",
        "threads",
        "CUDA",
        "kernel cache",
        "plugins",
        "self-test",
    ]
    assert "matches the library" in parts["launcher"] and "on 2 ranks" in parts["self-test"]
    assert "OMP_NUM_THREADS=1" in parts["threads"] and "shardwise.plugins.moe" in parts["plugins"]


@pytest.mark.slow
def test_a_launcher_that_starts_separate_jobs(tmp_path):
    (launcher := tmp_path / "mpiexec").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    launcher.chmod(0o755)
    status, parts = doctor("--launcher", launcher)
    assert status == 1 and parts["launcher"].startswith("FAILED") and "belongs to another MPI" in parts["launcher"]
    assert "ok" in parts["self-test"] and "one process" in parts["self-test"]


@pytest.mark.slow
def test_no_mpi_and_no_cache_are_no_faults(tmp_path):
    (tmp_path / "file").touch()
    status, parts = doctor(MPI4PY_LIBMPI=str(tmp_path / "absent.so"), NUMBA_CACHE_DIR=str(tmp_path / "file"))
    assert status == 0 and "`mpich` extra" in parts["MPI"] and "NUMBA_CACHE_DIR" in parts["kernel cache"]


@pytest.mark.slow
def test_measuring_records_speeds_and_keeps_those_of_the_other_link(tmp_path):
    (path := tmp_path / "speeds.json").write_text('{"bandwidth": 12.5, "tflops": 1e6}')
    status, parts = doctor("--measure", SHARDWISE_MACHINE=str(path))
    speeds = json.loads(path.read_text())
    assert status == 0 and str(path) in parts["speeds"]
    assert speeds.pop("bandwidth") == 12.5 and all(0 < speed < 1e6 for speed in speeds.values())
    assert speeds.keys() == {
        "tflops",
        "memory_speed",
        "elementwise_speed",
        "op_overhead",
        "local_latency",
        "local_bandwidth",
    }
