import ast
import importlib.metadata
import inspect
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.launching import ROOT, run_python, succeeds

import shardwise as sw

SOURCE_FOLDERS = ("core", "dist", "kernels", "plugins", "src/shardwise")
CYTHON_MODULES = sorted([*(ROOT / "core").rglob("*.pyx"), *(ROOT / "dist").rglob("*.pyx")])
UNOPTIMISED = {"CFLAGS": "-O0"}  # which compiles several times faster


def test_cython_modules_import_only_down_the_layers():
    """import-linter does not read Cython."""
    for folder, allowed in (("core", {"core", "dist"}), ("dist", {"dist"})):
        sources = "".join(path.read_text() for path in (ROOT / folder).rglob("*.p[yx][xd]"))
        assert sources and {*re.findall(r"^\s*(?:from|c?import) shardwise\.?(\w*)", sources, re.MULTILINE)} <= allowed


def test_importing_loads_no_plugin():
    succeeds("-c", "import sys, shardwise; assert not {'numba', 'shardwise.plugins', 'mpi4py'} & set(sys.modules)")


@pytest.fixture
def checkout(tmp_path):
    """A repository of what git would commit here."""
    left_out = shutil.ignore_patterns(".venv", ".git", "build", "__pycache__", ".*_cache")
    shutil.copytree(ROOT, copy := tmp_path / "copy", symlinks=True, ignore=left_out)
    for command in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.com commit -qm .",
        "clean -qdfx",
    ):
        subprocess.run(["git", *command.split()], cwd=copy, check=True, timeout=60)
    return copy


def python_files_of(checkout):
    """Where each would be, once installed."""
    return {
        Path(folder.removeprefix("src/shardwise"), path.relative_to(checkout / folder))
        for folder in SOURCE_FOLDERS
        for path in (checkout / folder).rglob("*")
        if path.suffix in (".py", ".pyi")
    }


@pytest.mark.slow
def test_installed_from_git_or_from_the_sdists_wheel_it_is_complete_and_runs_the_example(checkout):
    """One environment serves both, so that the dependencies are installed once."""
    folder, expected = checkout.parent, python_files_of(checkout)
    python, example = folder / "venv" / "bin" / "python", shutil.copy(ROOT / "examples" / "train_moe.py", folder)

    def pip(*arguments):
        succeeds("-m", "pip", "--python", python, *arguments, timeout=1200, env=UNOPTIMISED)

    def check_installation(*options):
        """Returns the requirements that it declares."""
        (package,) = folder.glob("venv/lib/*/site-packages/shardwise")
        assert {path.relative_to(package) for path in package.rglob("*") if path.suffix in (".py", ".pyi")} == expected
        assert "val_loss" in succeeds(example, "--steps", 2, *options, ranks=2, python=python, cwd=folder).stdout
        return next(importlib.metadata.distributions(name="shardwise", path=[str(package.parent)])).requires

    command = ["make", "wheel", "--old-file=.venv/with-dev", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(command, cwd=checkout, env=os.environ | UNOPTIMISED, check=True, timeout=1200)
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=checkout, timeout=60)
    wheelhouse = (checkout / "wheelhouse").rename(folder / "wheelhouse")
    (wheel,), (_,) = (wheelhouse.glob(pattern) for pattern in ("*.whl", "*.tar.gz"))

    venv.create(folder / "venv", symlinks=True)
    # Some versions of pip reject a file URL that names no host.
    pip("install", "--no-compile", f"shardwise[mpich,examples] @ git+file://localhost{checkout}")
    shutil.rmtree(checkout)
    requirements = check_installation()
    pip("install", "--no-compile", "--force-reinstall", "--no-deps", wheel)
    assert check_installation("--size", "tiny") == requirements

    program = "import shardwise as sw; reveal_type((sw.ones(3) + 1).sum().shape); sw.ones(3).absent"
    found = run_python("-m", "mypy", "--python-executable", python, "-c", program, cwd=folder).stdout
    assert re.search(r"tuple\[(builtins.)?int, ...\]", found) and '"Tensor" has no attribute "absent"' in found
    assert "Found 1 error" in found


@pytest.mark.parametrize("source", CYTHON_MODULES, ids=lambda source: source.stem)
def test_a_stub_matches_its_cython_module(source):
    def compare(declarations, owner):
        for node in declarations:
            if isinstance(node, ast.ClassDef):
                compare(node.body, getattr(owner, node.name))
            elif isinstance(node, ast.FunctionDef):
                member = getattr(owner, node.name)
                if not node.name.startswith("__") and not node.decorator_list:
                    declared = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
                    assert declared == {*inspect.signature(member).parameters}, node.name

    module = importlib.import_module(".".join(["shardwise", *source.relative_to(ROOT).with_suffix("").parts]))
    compare(ast.parse(source.with_suffix(".pyi").read_text()).body, module)


def test_the_stub_of_tensor_is_complete():
    declared = re.findall(r"^    (?:def )?(\w+)", (ROOT / "core/tensor/_tensor.pyi").read_text(), re.MULTILINE)
    assert {name for name in dir(sw.Tensor) if not name.startswith("_")} <= {*declared}
