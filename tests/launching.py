"""Running Python in other processes, always with a time-out."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_python(*arguments, ranks=None, timeout=600, python=sys.executable, cwd=ROOT, env=None):
    path = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])
    launcher = [] if ranks is None else [shutil.which("mpiexec", path=path), "-n", str(ranks)]
    environment = os.environ | {"PATH": path, "MPIEXEC_TIMEOUT": str(timeout)} | (env or {})
    command = [*launcher, str(python), *map(str, arguments)]
    return subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout + 10,
    )


def succeeds(*arguments, **options):
    result = run_python(*arguments, **options)
    assert result.returncode == 0, f"{result.stdout[-4000:]}\n{result.stderr[-8000:]}"
    return result
