"""Running the user's script: in this process, or as a job."""

import os
import runpy
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path


def run_script(script: str, arguments: Sequence[str]) -> None:
    """As `python script arguments` would."""
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


def search_path() -> str:
    """The `mpich` wheel's mpiexec is beside Python, and looks for its helpers on the PATH."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def launcher(given: str | None = None) -> list[str]:
    """The command that starts a job, up to its `-n`."""
    name, *options = shlex.split(given or "") or ["mpiexec"]
    found = shutil.which(name, path=search_path())
    if found is None:
        raise ValueError(f"there is no {name!r} on the PATH; load your site's MPI, or install the `mpich` extra")
    return [found, *options]
