"""Two ranks in network namespaces of their own, joined by a link of limited speed.

It needs Linux, MPICH, iproute2 and util-linux, and the right to make namespaces. They vanish with their processes.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import TIMEOUT_SECONDS, Figures

_OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"}
_OVER_TCP["SHARDWISE_SHARED_MEMORY"] = "0"


def output_across(arguments: list[str], megabits: int) -> Figures:
    """What a Python script emits on two ranks, with each direction of their link limited to `megabits` a second."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | _OVER_TCP | {"PATH": path, "MPIEXEC_TIMEOUT": str(TIMEOUT_SECONDS)}
    environment["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // 2, 1))  # each believes it has a machine
    with _namespace() as near, _namespace() as far:
        _run(near, f"ip link add wire type veth peer name wire netns {far}")
        for number, holder in enumerate((near, far), start=1):
            _run(holder, f"ip address add 10.77.0.{number}/24 dev wire")
            _run(holder, "ip link set wire up")
            # With a smaller burst, the ranks' own cores would cut up the segments that a network card takes whole.
            _run(holder, f"tc qdisc add dev wire root tbf rate {megabits}mbit burst 128kb latency 50ms")
        time.sleep(1.5)  # Linux may take a second to report the carrier, and MPI passes over a device without one
        ranks = [["-n", "1", *_inside(holder), sys.executable, *arguments] for holder in (near, far)]
        command = [shutil.which("mpiexec", path=path) or "mpiexec", *ranks[0], ":", *ranks[1]]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS + 10)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


@contextmanager
def _namespace() -> Iterator[int]:
    """The id of a process that holds one open. MPI finds its devices in sysfs, so that is mounted afresh."""
    script = "mount -t sysfs sysfs /sys && ip link set lo up && echo ready && exec cat"
    command = ["unshare", "--net", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        if holder.stdout.readline() != "ready\n":
            sys.exit("cannot make a network namespace; run this as root, on Linux with iproute2")
        yield holder.pid


def _inside(holder: int) -> list[str]:
    return ["nsenter", "--target", str(holder), "--net", "--mount", f"--wd={Path.cwd()}"]


def _run(holder: int, command: str) -> None:
    if subprocess.run([*_inside(holder), *command.split()], timeout=30).returncode:
        sys.exit(f"cannot set the link up: `{command}` failed")
