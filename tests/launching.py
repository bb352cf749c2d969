"""Running Python in other processes, always with a time-out."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def started(*arguments, ranks=None, timeout=600, python=sys.executable, cwd=ROOT, env=None, wrapper=()):
    """A process that is ended on the way out, if it has not ended by then."""
    path = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])
    launcher = [] if ranks is None else [shutil.which("mpiexec", path=path), "-n", str(ranks)]
    environment = os.environ | {"PATH": path, "MPIEXEC_TIMEOUT": str(timeout)} | (env or {})
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*wrapper, *launcher, str(python), *map(str, arguments)]
    with subprocess.Popen(command, cwd=cwd, env=environment, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def run_python(*arguments, timeout=600, **options):
    with started(*arguments, timeout=timeout, **options) as process:
        output = process.communicate(timeout=timeout + 10)
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def succeeds(*arguments, **options):
    result = run_python(*arguments, **options)
    assert result.returncode == 0, f"{result.stdout[-4000:]}\n{result.stderr[-8000:]}"
    return result
