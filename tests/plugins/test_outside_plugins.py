"""A plugin from outside can do what the built-in ones do, and one from the first manual still works."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from support.launching import ROOT, succeeds

import shardwise as sw
from shardwise import nn

GROUPED = ["grouped_linear", "grouped_outer_sum", "grouped_sum"]


def groups(counts):
    stops = np.cumsum(counts)
    return enumerate(map(slice, stops - counts.ravel(), stops))


@pytest.fixture
def own_kernels():
    """A function that replaces the experts' kernels, and returns a count of their calls."""
    restores, calls = [getattr(sw.ops, name).snapshot() for name in GROUPED], Counter()

    def grouped_linear(counts, x, weight, bias, out):
        calls["grouped_linear"] += 1
        out.fill(0)
        for group, rows in groups(counts):
            out[rows] = x[rows] @ weight[group] + (0 if bias is None else bias[group])

    def grouped_outer_sum(counts, x, y, out):
        calls["grouped_outer_sum"] += 1
        for group, rows in groups(counts):
            out[group] = x[rows].T @ y[rows]

    def grouped_sum(counts, x, out):
        calls["grouped_sum"] += 1
        for group, rows in groups(counts):
            out[group] = x[rows].sum(0)

    def install():
        for kernel in (grouped_linear, grouped_outer_sum, grouped_sum):
            getattr(sw.ops, kernel.__name__).kernel("cpu", dtypes=sw.FLOATS, override=True)(kernel)
        return calls

    yield install
    for restore in restores:
        restore()


@pytest.mark.ranks
def test_moe_uses_a_plugin_s_kernels_in_forward_and_backward(own_kernels):
    mesh = sw.init_mesh(ep=-1)
    layer = sw.shard_layer(nn.MoE(3, 4, 5, capacity_factor=1), mesh, {"experts.*": [sw.Shard(0)]})
    x = sw.randn((11, 3), mesh=mesh, placements=[sw.Shard(0)], requires_grad=True)

    def outcome():
        y = layer(x)[0]
        return [tensor.numpy() for tensor in (y, *sw.grad((y * y).sum(), [x, *layer.parameters()]))]

    expected, calls = outcome(), own_kernels()
    for found, wanted in zip(outcome(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
    assert calls == {"grouped_linear": 4, "grouped_outer_sum": 2, "grouped_sum": 2}


def test_frozen_and_decoding_experts_use_them_too(own_kernels):
    layer, x = nn.MoE(3, 4, 5, activation="swiglu", bias=False).requires_grad_(False), sw.randn((4, 3))
    expected, calls = layer(x)[0].numpy(), own_kernels()
    for run in (layer, sw.no_grad()(layer.forward)):
        np.testing.assert_allclose(run(x)[0].numpy(), expected, rtol=1e-4, atol=1e-6)
    assert calls == {"grouped_linear": 6}


def test_grouped_linear_by_itself():
    x, weight, bias = (np.arange(np.prod(shape), dtype=float).reshape(shape) for shape in ((6, 2), (3, 2, 4), (3, 4)))
    expected = np.concatenate([x[:2] @ weight[0] + bias[0], x[2:5] @ weight[2] + bias[2], np.zeros((1, 4))])
    np.testing.assert_array_equal(sw.ops.grouped_linear([2, 0, 3], x, weight, bias).numpy(), expected)
    for counts, words in (([2, 2, 3], "do not divide"), ([2, -1, 3], "do not divide"), ([2, 3], "the shapes must be")):
        with pytest.raises(ValueError, match=words):
            sw.ops.grouped_linear(counts, x, weight, bias)


PLANNED = """
import numpy as np, shardwise as sw
import shardwise_add_rms_norm, shardwise_custom_relu
from early_running_sum import running_sum
from shardwise import kernels
from shardwise.core import piece_of
from shardwise.dist import Piece

@sw.collective()
def looks_at_values(x: sw.Tensor) -> Piece:
    assert kernels.is_meta(piece_of(x).array) and not kernels.is_meta(np.ones(1))
    return piece_of(x)

sw.register(shardwise_add_rms_norm, shardwise_custom_relu)
x = sw.ones((2**20, 2**14), mesh=sw.init_mesh(dp=-1), placements=[sw.Shard(0)], requires_grad=True)
normed = sw.ops.add_rms_norm(sw.ops.custom_relu(x), sw.ones(2**14, requires_grad=True), x).normed
normed.sum().backward()
running_sum(looks_at_values(normed.detach().sum(1)))
"""


def test_the_planner_runs_outside_ops_and_counts_their_cost(tmp_path):
    (script := tmp_path / "job.py").write_text(PLANNED)
    folders = "examples/plugins/add_rms_norm:examples/plugins/custom_relu:tests/data/plugins"
    found = json.loads(
        succeeds("-m", "shardwise", "plan", "-n", 4, "--json", script, env={"PYTHONPATH": folders}).stdout
    )
    local = 2**34 // 4
    assert found["matmul_flops"] == (5 + 13) * local
    assert found["peak_bytes"] > 4 * 4 * local and found["axes"]["dp"]["calls"]


EARLY = """
import numpy as np, shardwise as sw
import early_row_scale
from early_running_sum import running_sum

sw.register(early_row_scale)
x = np.array([[1.0, -3.0], [2.0, 2.0]])
assert np.allclose(sw.ops.row_scale(x, 1.0).numpy(), x / 5)
assert running_sum(x[0]).tolist() == [1, -2]
assert sw.testing.check_op("row_scale").derivatives == 2 and sw.testing.check_op(running_sum).layouts
"""


def test_the_plugins_of_the_first_manual_still_work():
    succeeds("-W", "error", "-c", EARLY, env={"PYTHONPATH": "tests/data/plugins"})


def test_the_reference_lists_the_ops_that_the_engine_requires():
    sources = [path for path in (ROOT / "core").glob("*/*.py*") if path.suffix in (".py", ".pyx")]
    engine = "".join(path.read_text() for path in sources if path.stem not in ("_methods", "spellings"))
    called = set(re.findall(r"(?<![`\w.])ops\.(\w+)\(", engine))
    section = (ROOT / "docs/plugin-reference.md").read_text().partition("## Ops that the engine requires")[2]
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^\| (`.*?) \|", section))))
    assert "add" in called and called <= listed <= set(dir(sw.ops))
