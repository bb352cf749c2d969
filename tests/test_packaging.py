import re
import shutil
import subprocess
import tomllib

from launching import ROOT, succeeds

SOURCE_FOLDERS = ("core", "dist", "kernels", "plugins", "src/shardwise")


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["shardwise", *marker.parent.relative_to(ROOT).parts]).replace(".src.shardwise", "")
        for folder in SOURCE_FOLDERS
        for marker in (ROOT / folder).rglob("__init__.py")
        if marker == marker.resolve()
    }
    assert found == set(listed)


def test_cython_modules_import_only_down_the_layers():
    """import-linter does not read .pyx files."""
    sources = "".join(path.read_text() for path in (ROOT / "core").glob("*.pyx"))
    assert set(re.findall(r"^\s*(?:from|c?import) shardwise\.?(\w*)", sources, re.MULTILINE)) == {"core", "dist"}


def test_importing_loads_no_plugin():
    succeeds("-c", "import sys, shardwise; assert not {'numba', 'shardwise.plugins', 'mpi4py'} & set(sys.modules)")


def test_installed_from_git_the_example_runs_outside_the_checkout(tmp_path):
    repository, elsewhere = tmp_path / "repository", tmp_path / "elsewhere"
    shutil.copytree(ROOT, repository, symlinks=True, ignore=shutil.ignore_patterns(".venv", ".git", "build"))
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True, timeout=60)
    python = tmp_path / "venv" / "bin" / "python"
    succeeds("-m", "venv", python.parents[1])
    # The pip that comes with Python 3.11 rejects a file URL that names no host.
    succeeds(
        "-m",
        "pip",
        "install",
        f"shardwise[mpich,examples] @ git+file://localhost{repository}",
        python=python,
        timeout=1200,
    )
    elsewhere.mkdir()
    shutil.copy(ROOT / "examples" / "train_moe.py", elsewhere)
    shutil.rmtree(repository)
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    result = succeeds("train_moe.py", "--steps", 2, ranks=2, python=python, cwd=elsewhere, env=cache)
    assert "val_loss" in result.stdout
