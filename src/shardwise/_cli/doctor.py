"""`shardwise doctor`: what this installation is made of, and whether it works. Whatever may crash runs apart."""

import functools
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import warnings
from collections.abc import Callable

import threadpoolctl

from shardwise._debug.scripts import launcher, search_path
from shardwise._debug.tables import printable, size
from shardwise._estimate.machine import SPEEDS, record_speeds, speeds_path
from shardwise.core.opdef.registry import PluginWarning, registry
from shardwise.dist.runtime.cores import obeyed_variable, usable_cores

_TIMEOUT_SECONDS = 180

_LIBRARY = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.get_vendor()[0], ".".join(map(str, MPI.get_vendor()[1])), "through mpi4py", mpi4py.__version__)
"""
_JOB = """
import shardwise as sw
assert sw.get_world_size() == 2, "it started two jobs of one rank each, so it belongs to another MPI"
sw.barrier()
"""
_CUDA = """
import shardwise as sw
from shardwise.dist import devices
assert (sw.ones(3, device="cuda") + 1).tolist() == [2, 2, 2], "a kernel gave a wrong result"
print("works", "in numba's simulator" if "simulated" in devices.cuda().__name__ else "on the first GPU")
"""
_CACHE = "import json; from shardwise.kernels.runtime.cache import usage; print(json.dumps(usage()))"
_MEASURE = "from shardwise._estimate.measure import main; main()"
_SELF_TEST = """
import numpy as np, shardwise as sw
mesh, (x, w) = sw.init_mesh(dp=-1), np.random.default_rng(0).standard_normal((2, 5, 5))
weight = sw.shard_tensor(w, mesh, [sw.Shard(1)], requires_grad=True)
y = sw.shard_tensor(x, mesh, [sw.Shard(0)]) @ weight
(y * y).sum().backward()
assert np.allclose(y.numpy(), x @ w) and np.allclose(weight.grad.numpy(), 2 * x.T @ x @ w), "the result is wrong"
"""


class _Fault(Exception):
    pass


def doctor(given_launcher: str | None, measures: bool) -> int:
    """Prints a line for each part. Returns 1 if any is broken; MPI and CUDA may be absent."""
    job: list[str] = []

    def check_launcher() -> str:
        if not _has_mpi():
            return "none is needed without an MPI library"
        try:
            command = [*launcher(given_launcher), "-n", "2"]
        except ValueError as error:
            raise _Fault(error) from None
        try:
            _python(_JOB, command)
        except _Fault as fault:
            raise _Fault(f"{command[0]} cannot start a job: {fault}") from None
        job.extend(command)
        return f"{command[0]}, which matches the library"

    def self_test() -> str:
        _python(_SELF_TEST, job)
        return f"a sharded product and its gradient equal NumPy's on {'2 ranks' if job else 'one process'}"

    def measure() -> str:
        speeds = json.loads(_python(_MEASURE, job).splitlines()[-1])
        try:
            record_speeds(speeds)
        except OSError as error:
            raise _Fault(
                f"cannot record the speeds: {error}; set SHARDWISE_MACHINE to a file that can be written"
            ) from None
        listed = ", ".join(f"{name} {speed:g} {SPEEDS[name]}" for name, speed in speeds.items())
        return f"{listed}; saved in {speeds_path()}"

    parts: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "MPI": lambda: _has_mpi() or "no library, so one process only; load your site's, or add the `mpich` extra",
        "launcher": check_launcher,
        "BLAS": _blas,
        "threads": _threads,
        "CUDA": _cuda,
        "kernel cache": _cache,
        "plugins": _plugins,
        "self-test": self_test,
        **({"speeds": measure} if measures else {}),
    }
    faults = 0
    for name, check in parts.items():
        try:
            verdict, finding = "ok", check()
        except _Fault as fault:
            verdict, finding, faults = "FAILED", str(fault), faults + 1
        print(f"{verdict:<8}{name:<14}{printable(finding)}", flush=True)
    return int(faults > 0)


def _python(program: str, job: list[str] | None = None) -> str:
    environment = os.environ | {"PATH": search_path(), "SHARDWISE_TIMEOUT": str(_TIMEOUT_SECONDS // 2)}
    command = [*(job or []), sys.executable, "-c", program]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, errors="replace", **streams) as process:  # type: ignore[call-overload]
        try:
            output, errors = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # which a launcher passes on
            raise _Fault(f"no answer within {_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        lines = [line for line in errors.splitlines() if line.strip(" -=")]
        raised = [line for line in lines if line.partition(":")[0].endswith("Error")]
        raise _Fault(raised[-1] if raised else " ".join(lines[:4]) or f"status {process.returncode}")
    return output.strip()


def _versions() -> str:
    packages = (f"{name} {importlib.metadata.version(name)}" for name in ("shardwise", "numpy", "numba"))
    return f"{', '.join(packages)}, Python {platform.python_version()} on {platform.system()} {platform.machine()}"


@functools.cache
def _has_mpi() -> str:
    try:
        return _python(_LIBRARY)
    except _Fault:
        return ""


def _blas() -> str:
    found = [library for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]
    described = (f"{x['internal_api']} {x['version']} for {x.get('architecture', 'this processor')}" for x in found)
    return "; ".join(described) or "unknown, so its threads cannot be limited"


def _threads() -> str:
    obeyed = {name for library in threadpoolctl.threadpool_info() if (name := obeyed_variable(library))}
    chosen = " ".join(f"{name}={os.environ[name]}" for name in sorted(obeyed))
    return f"{len(usable_cores())} usable core(s); " + (f"set by {chosen}" if chosen else "the ranks share them evenly")


def _cuda() -> str:
    try:
        return _python(_CUDA)
    except _Fault as fault:
        if str(fault).startswith("RuntimeError: device 'cuda'"):
            return f"not available: {str(fault).partition(': ')[2]}"
        raise


def _cache() -> str:
    if not (usage := json.loads(_python(_CACHE))):
        return "not writable, so each process compiles its kernels; point NUMBA_CACHE_DIR at a folder that is"
    folder, count, nbytes = usage
    return f"{folder} holds {count} kernel(s) in {size(nbytes)}"


def _plugins() -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)
        registry.load()
    if registry.failures:
        raise _Fault("; ".join(registry.failures))
    return ", ".join(f"{f'{p.name} {p.version}'.strip()} ({len(p.ops)} ops)" for p in registry.plugins)
