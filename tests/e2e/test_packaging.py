import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.launching import ROOT, run_python, succeeds

import shardwise as sw

SOURCE_FOLDERS = ("core", "dist", "kernels", "plugins", "src/shardwise")
UNOPTIMISED = {"CFLAGS": "-O0"}  # which compiles several times faster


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


@pytest.fixture
def checkout(tmp_path):
    """A repository of what git would commit here."""
    shutil.copytree(ROOT, copy := tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns(".venv", ".git"))
    for command in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.com commit -qm .",
        "clean -qdfx",
    ):
        subprocess.run(["git", *command.split()], cwd=copy, check=True, timeout=60)
    return copy


def install_and_train(requirement, checkout):
    """Returns the Python of a new environment, where the example has run with the checkout gone."""
    folder = checkout.parent
    succeeds("-m", "venv", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    succeeds("-m", "pip", "install", "--no-compile", requirement, python=python, timeout=1200, env=UNOPTIMISED)
    shutil.copy(ROOT / "examples" / "train_moe.py", folder)
    shutil.rmtree(checkout)
    assert "val_loss" in succeeds("train_moe.py", "--steps", 2, ranks=2, python=python, cwd=folder).stdout
    return python


@pytest.mark.slow
def test_installed_from_git_the_example_runs(checkout):
    # The pip that comes with Python 3.11 rejects a file URL that names no host.
    install_and_train(f"shardwise[mpich,examples] @ git+file://localhost{checkout}", checkout)


@pytest.mark.slow
def test_the_wheel_built_from_the_sdist_runs_the_example_and_has_types(checkout):
    command = ["make", "wheel", "--old-file=.venv/with-dev", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(command, cwd=checkout, env=os.environ | UNOPTIMISED, check=True, timeout=1200)
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=checkout, timeout=60)
    (wheel,), (_,) = ((checkout / "wheelhouse").glob(pattern) for pattern in ("*.whl", "*.tar.gz"))
    python = install_and_train(f"{wheel}[mpich,examples]", checkout)

    program = "import shardwise as sw; reveal_type((sw.ones(3) + 1).sum().shape); sw.ones(3).absent"
    found = run_python("-m", "mypy", "--python-executable", python, "-c", program, cwd=checkout.parent).stdout
    assert re.search(r"tuple\[(builtins.)?int, ...\]", found) and '"Tensor" has no attribute "absent"' in found
    assert "Found 1 error" in found


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "core").glob("*.pyx")))
def test_a_stub_matches_its_cython_module(name):
    def compare(declarations, owner):
        for node in declarations:
            if isinstance(node, ast.ClassDef):
                compare(node.body, getattr(owner, node.name))
            elif isinstance(node, ast.FunctionDef):
                member = getattr(owner, node.name)
                if not node.name.startswith("__") and not node.decorator_list:
                    declared = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
                    assert declared == {*inspect.signature(member).parameters}, node.name

    compare(ast.parse((ROOT / "core" / f"{name}.pyi").read_text()).body, getattr(sw.core, name))


def test_the_stub_of_tensor_is_complete():
    declared = re.findall(r"^    (?:def )?(\w+)", (ROOT / "core" / "_tensor.pyi").read_text(), re.MULTILINE)
    assert {name for name in dir(sw.Tensor) if not name.startswith("_")} <= {*declared}
