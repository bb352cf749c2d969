"""The GPU kit's `run.py`: install Shardwise with no network, and pass all arguments on to tests/gpu/run_on_gpu.py.

Run from the top of a Shardwise working tree, it uses that tree's code, and otherwise the copy in the kit. It installs
into that tree's `build/gpu-env`, a virtual environment that also sees the packages of the Python that runs this.
"""

import hashlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

KIT = Path(__file__).resolve().parent
RUNNER = Path("tests", "gpu", "run_on_gpu.py")
TREE = Path.cwd() if RUNNER.is_file() else KIT / "source"
ENVIRONMENT = TREE / "build" / "gpu-env"
PYTHON = ENVIRONMENT / "bin" / "python"
START, SECONDS_TO_INSTALL = time.monotonic(), 480


def require_what_the_kit_lacks():
    is_simulated = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")
    needed = ["numpy", "llvmlite"] if is_simulated else ["numpy", "llvmlite", "cupy"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}, which the kit cannot hold; use a Python that has it")


def create_environment():
    """`--system-site-packages` would miss this Python's packages if it is itself in a virtual environment."""
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    folders = [folder for folder in (site.getusersitepackages(), *site.getsitepackages()) if folder in sys.path]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": ENVIRONMENT}))
    (packages / "machine.pth").write_text("".join(f"import site; site.addsitedir({name!r})\n" for name in folders))
    # CuPy and numba-cuda look for the wheels of CUDA's libraries in the environment itself, and not along `sys.path`.
    if libraries := [path for folder in folders if (path := Path(folder, "nvidia")).is_dir()]:
        (packages / "nvidia").symlink_to(libraries[0])


def pip_install(*arguments):
    (pip,) = (KIT / "wheels").glob("pip-*.whl")
    command = [PYTHON, pip / "pip", "--isolated", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    offline = ["--no-index", "--find-links", KIT / "wheels", "--no-build-isolation", "--root-user-action=ignore"]
    try:
        subprocess.run(
            [*command, *offline, *arguments], check=True, timeout=START + SECONDS_TO_INSTALL - time.monotonic()
        )
    except subprocess.SubprocessError as error:
        reason = "took too long" if isinstance(error, subprocess.TimeoutExpired) else "failed, as pip says above"
        sys.exit(f"installing {' '.join(map(str, arguments))} {reason}; docs/cuda.md lists what the machine needs")


def build_inputs(tree):
    """The files whose change calls for a new build. Python sources are used where they lie."""
    sources = [*tree.glob("core/**/*.p[yx][xd]"), *tree.glob("dist/**/*.p[yx][xd]")]
    return [tree / "pyproject.toml", tree / "setup.py", *sorted(sources)]


def is_built(tree):
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return all(source.with_suffix(suffix).exists() for source in build_inputs(tree) if source.suffix == ".pyx")


def install():
    """Unless it has been done for the same wheels and Cython sources."""
    sources = [path.read_bytes() for path in build_inputs(TREE)]
    inputs = [sys.executable, TREE, *sorted((KIT / "wheels").iterdir()), *sources]
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    if stamp.exists() and is_built(TREE):
        return
    print(f"installing {TREE} into {ENVIRONMENT}", flush=True)
    create_environment()
    # The launcher, the library and mpi4py must match, so these are always the kit's. Of the rest, the machine's stay.
    pip_install("--ignore-installed", "--no-deps", "mpich", "mpi4py")
    pip_install("--requirement", KIT / "requirements.txt")
    pip_install("--editable", TREE)
    stamp.touch()


def main():
    require_what_the_kit_lacks()
    install()
    if nvcc := shutil.which("nvcc"):  # numba-cuda finds NVVM there, which is too large to bring
        os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))
    os.execv(PYTHON, [PYTHON, TREE / RUNNER, f"--spent={time.monotonic() - START:.0f}", *sys.argv[1:]])


if __name__ == "__main__":
    main()
