"""The CUDA back end without a GPU: run in numba's simulator, and compiled to PTX."""

import ast
import importlib.util
import json
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.launching import ROOT, run_python, succeeds

import shardwise as sw
from shardwise.core.opdef.primitive import Op
from shardwise.dist.devices import simulated

SIMULATOR = {"NUMBA_ENABLE_CUDASIM": "1"}
SHARES = 3  # of the longest tests, so that several workers can take them on; each costs a start
has_compiler = all(map(importlib.util.find_spec, ("numba_cuda", "cupy")))


def test_every_op_has_cuda_kernels_for_all_that_it_has_on_the_cpu():
    listed = succeeds("-m", "shardwise", "ops").stdout
    assert not [line for line in listed.splitlines() if re.search(r"\bcpu (?!cuda)", line)]
    assert listed.count("cpu cuda") > 100


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_the_checker_finds_every_op_equal_to_its_cpu_reference(share):
    names = [line.split()[0] for line in succeeds("-m", "shardwise", "ops").stdout.splitlines()[1:]][share::SHARES]
    result = succeeds("-m", "shardwise", "check", "--device", "cuda", *names, env=SIMULATOR, timeout=1500)
    rows = [row for row in result.stdout.splitlines() if row.startswith("ok")]
    assert len(rows) == len(names) > 0
    for row in rows:
        assert "not run" not in row and "CUDA layouts" in row
        assert ("CUDA kernels" in row) == isinstance(getattr(sw.ops, row.split()[1]), Op)


def test_one_process():
    result = succeeds("-m", "pytest", "-q", "tests/cuda", env=SIMULATOR | {"CUDA_LAUNCH_BLOCKING": "0"})
    assert "skipped" not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "aware"), [(2, "1"), (3, "0")])
def test_ranks_with_and_without_staging(ranks, aware):
    files = [f"tests/cuda/test_cuda_{name}.py" for name in ("tensors", "training")]
    result = succeeds("-m", "pytest", "-q", *files, ranks=ranks, env=SIMULATOR | {"SHARDWISE_CUDA_AWARE_MPI": aware})
    assert result.stdout.count(" passed") == ranks and "skipped" not in result.stdout


@pytest.mark.slow
def test_the_example(tmp_path):
    (tmp_path / "text").write_bytes("".join(topics.values()).encode()[:60])
    runs = []
    for device in ("cuda", "cpu"):
        options = ["--size", "tiny", "--steps", 2, "--data", tmp_path / "text", "--log", tmp_path / "log"]
        succeeds("examples/train_moe.py", *options, "--device", device, ranks=2, env=SIMULATOR)
        log = map(json.loads, (tmp_path / "log").read_text().splitlines())
        runs.append([entry.get("loss") or entry["val_loss"] for entry in log])
    np.testing.assert_allclose(*runs, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not has_compiler, reason="needs the `cuda-compiler` extra")
@pytest.mark.parametrize("share", range(SHARES))
def test_every_kernel_compiles_for_sm_80_and_sm_90(share):
    found = json.loads(succeeds("tests/cuda/compile_cuda.py", share, SHARES, timeout=1500).stdout)
    assert found["compiled"] and not found["faults"]

    sources = [*(ROOT / "kernels" / "cuda").glob("*.py"), *(ROOT / "examples" / "plugins").glob("*/shardwise_*.py")]
    strides_over_a_grid = {
        f"{'shardwise.kernels.cuda.' * (source.parent.name == 'cuda')}{source.stem}.{node.name}"
        for source in sources
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any("cuda.grid" in ast.unparse(part) for part in node.body if not isinstance(part, ast.FunctionDef))
    }
    assert set(found["definitions"]) == strides_over_a_grid

    # libdevice reduces a huge angle in float64, and normal draws use it in order to equal the CPU's.
    assert set(found["with_float64"]) <= {"sin", "cos", "tan", "_normal"}


@pytest.mark.skipif(not has_compiler, reason="needs the `cuda-compiler` extra")
def test_the_simulated_array_offers_only_what_cupy_has():
    offered = sorted(simulated.PROPERTIES | simulated.METHODS | simulated.READS | {"get", "set", "base", "device"})
    succeeds("-c", f"import cupy; assert not set({offered}) - set(dir(cupy.ndarray))")


def test_the_simulated_array_is_as_strict_as_cupy():
    array = simulated.upload(np.ones(3))
    for misuse in (np.asarray, np.ascontiguousarray, np.ones(3).__add__, lambda x: np.concatenate([x, np.ones(3)])):
        with pytest.raises(TypeError):
            misuse(array)


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("sys.modules['cupy'] = None", "`cuda12` or `cuda13` extra"),
        ("", "needs an NVIDIA GPU" if has_compiler else "extra"),
    ],
)
def test_asking_for_cuda_without_the_extra_or_a_gpu(prelude, message):
    program = f"import sys; {prelude or 'pass'}; import shardwise as sw; sw.nn.Linear(1, 1).to('cuda')"
    result = run_python("-c", program, env={"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": "0"})
    assert result.returncode == 1 and message in result.stderr.splitlines()[-1]


def test_a_job_on_the_cpu_loads_nothing_of_cuda():
    program = "import sys, shardwise as sw; sw.ones(2).exp().sum(); print({'cupy', 'numba.cuda'} & set(sys.modules))"
    assert succeeds("-c", program).stdout == "set()\n"
