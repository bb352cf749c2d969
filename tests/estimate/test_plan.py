"""`shardwise plan`, beside real runs of the same script."""

import json
import runpy
import sys

import numpy as np
import pytest
from support.launching import run_python, succeeds

import shardwise as sw
from shardwise._estimate.dry_run import dry_run

DENSE = """
import contextlib, json, sys, tracemalloc
import numpy as np, shardwise as sw
from shardwise import nn, optim
from shardwise.nn import functional as F

class Block(nn.Module):
    def __init__(self, width):
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = sw.split(self.qkv(self.norm(x)).reshape(*x.shape[:2], 4, -1).transpose(0, 2, 1, 3), 3, axis=-1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 2, 1, 3).reshape(x.shape))
        return x + F.dropout(self.down(F.gelu(self.up(x))), 0.1)

def train(width, batch, watching):
    model = nn.Sequential(nn.Embedding(99, width), *(Block(width) for _ in range(3)), nn.Linear(width, 99))
    by_column, by_row = {"tp": sw.Shard(1)}, {"tp": sw.Shard(0)}
    sw.shard_layer(model, mesh, {"*.[qu]*.weight": by_column, "*.[qu]*.bias": by_row, "*.[od]*.weight": by_row})
    optimizer = optim.AdamW(model.parameters())
    if stage:
        sw.shard_optimizer(optimizer, getattr(sw, f"ShardingStage{stage}")("dp"))
    for _ in range(2):
        with watching() as trace:
            ids = sw.shard_tensor(np.arange(batch * 64).reshape(batch, 64) % 99, mesh, {"dp": sw.Shard(0)})
            F.cross_entropy(model(ids), ids).backward()
            optim.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return trace

mesh, stage, batch = sw.init_mesh(dp=-1, tp=int(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3])
trace, axes = train(256, batch, sw.trace), {}  # also loads the kernels
tracemalloc.start()
train(256, batch, contextlib.nullcontext)
for entry in trace.collectives:
    axes["+".join(entry.axes)] = axes.get("+".join(entry.axes), 0) + entry.nbytes
if sw.get_rank() == 0:
    print(json.dumps([axes, tracemalloc.get_traced_memory()[1]]))
"""


def plan(ranks, *arguments, warm=True, **options):
    result = succeeds("-m", "shardwise", "plan", "-n", ranks, "--json", *arguments, warm=warm, **options)
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "stage", "batch"), [(1, 0, 8), (2, 0, 31), (2, 1, 8), (1, 2, 8), (1, 3, 16)])
def test_bytes_equal_a_real_trace_and_memory_is_near(tmp_path, tp, stage, batch):
    (script := tmp_path / "dense.py").write_text(DENSE)
    axes, peak = json.loads(succeeds(script, tp, stage, batch, ranks=4, warm=True).stdout)
    found = plan(4, script, tp, stage, batch)
    assert {axis: row["bytes"] for axis, row in found["axes"].items()} == axes
    assert found["peak_bytes"] == pytest.approx(peak, rel=0.15)


def test_matmul_work_and_time_of_the_example():
    options = "--tflops", 0.05, "--bandwidth", 1, "--bandwidth", "ep=2", "--latency", 100
    found = plan(2, *options, "examples/train_moe.py", "--size", "medium")
    width, hidden, layers, context, tokens = 256, 512, 4, 128, 16 * 128 // 2
    per_layer = 4 * width**2 + 2 * context * width + 8 * width + 2 * 2 * width * hidden
    assert found["matmul_flops"] == 6 * tokens * (layers * per_layer + 256 * width)
    (traffic,) = found["axes"].values()
    assert traffic["bytes"] > layers * 4 * (tokens * 2 * width * 4) and traffic["bytes"] / 2 < traffic["sent"]
    expected = found["matmul_flops"] / 5e10 + traffic["sent"] / 2e9 + traffic["calls"] * 1e-4
    assert found["step_seconds"] == pytest.approx(expected)


def test_fifty_billion_parameters_need_no_memory():
    """The limit is on address space, so an array that was really made would fail."""
    limited = ["prlimit", f"--as={2 * 2**30}"] if sys.platform == "linux" else []
    arguments = "examples/train_moe.py", "--size", "huge", "--mesh", "dp=8,ep=8,tp=8", "--zero", 3
    found = plan(512, *arguments, warm=False, wrapper=limited, env={"OMP_NUM_THREADS": "1"})
    assert found["parameters"] > 50e9 and {"dp", "ep", "tp"} <= found["axes"].keys()
    assert found["peak_bytes"] > found["resting_bytes"] > 16 * found["parameters"] / 512


@pytest.mark.parametrize("options", [("--gate", "gshard", "--capacity-factor", 1.0), ("--mesh", "sp=2,ep=3")])
def test_other_routing(options):
    assert plan(6, "examples/train_moe.py", *options)["axes"]["ep"]["bytes"] > 10**6


@pytest.mark.slow
def test_frozen_experts_cost_six_products():
    def script():
        mesh = sw.init_mesh(ep=-1)
        layer = sw.nn.MoE(64, 32, 16, 8, activation="swiglu", bias=False, dtype="bfloat16")
        sw.shard_layer(layer, mesh, {"experts.*": [sw.Shard(0)]}).experts.requires_grad_(False)
        x = sw.randn((4096, 64), mesh=mesh, placements=[sw.Shard(0)]).requires_grad_()
        layer(x, stats=False)[0].sum().backward()

    experts, gate = 6 * 2 * (4096 * 8) * 64 * 32, 3 * 2 * 4096 * 64 * 16
    assert dry_run(script, 2, 0).work.flops == (experts + gate) // 2


def test_a_checkpoint_is_left_alone(tmp_path):
    (script := tmp_path / "save.py").write_text(
        "import shardwise as sw\n"
        "x = sw.ones((8, 8), mesh=sw.init_mesh(dp=-1), placements=[sw.Shard(0)])\n"
        "sw.save_state_dict({'x': x @ x.T}, 'saved'); print('done')"
    )
    result = succeeds("-m", "shardwise", "plan", "-n", 4, script, warm=True, cwd=tmp_path)
    assert "never steps an optimizer" in result.stdout and "done" in result.stderr
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / x.sum().item()", "every value reads as 0"),
        ("x[x > 0]", "depends on values, which a plan does not have"),
        (
            "stages = [sw.shard_layer(sw.nn.Linear(4, 4), sw.ProcessMesh([rank])) for rank in (0, 1)]\n"
            "sw.Pipeline(stages, sw.nn.functional.mse_loss, 2).step(sw.ones((4, 4)), sw.ones((4, 4)))",
            "plan each stage as a job of its own",
        ),
    ],
)
def test_what_cannot_be_planned_says_so(tmp_path, body, words):
    (script := tmp_path / "job.py").write_text(
        f"import shardwise as sw\nx = sw.ones(4, mesh=sw.init_mesh(a=2))\n{body}"
    )
    result = run_python("-m", "shardwise", "plan", "-n", 2, script, warm=True)
    assert result.returncode and words in result.stderr


@pytest.mark.parametrize("options", [("-n", 0), ("-n", 10**9), ("-n", 2, "--rank", 2), ("-n", 2, "--bandwidth", "a=0")])
def test_bad_options(options):
    result = run_python("-m", "shardwise", "plan", *options, "examples/train_moe.py", warm=True)
    assert result.returncode == 2 and "must be" in result.stderr


def test_a_dry_run_neither_uses_nor_leaves_plans_and_counts_only_its_own_memory(tmp_path):
    (script := tmp_path / "product.py").write_text("import shardwise as sw\nx = sw.ones((7, 300))\nx @ x.T")
    sw.ops.matmul.forget_plans()
    first = dry_run(lambda: runpy.run_path(str(script)), ranks=1, rank=0)
    assert not sw.ops.matmul.plans
    x = sw.ones((7, 300))
    assert (x @ x.T).tolist() == [[300] * 7] * 7
    assert (
        dry_run(lambda: runpy.run_path(str(script)), ranks=1, rank=0).work.flops == first.work.flops == 2 * 7 * 300 * 7
    )
    script.write_text("import shardwise as sw\nsw.ones(3)")
    assert (
        dry_run(lambda: runpy.run_path(str(script)), ranks=1, rank=0).peak_bytes < 100 < 4 * 7 * 300 <= first.peak_bytes
    )


def test_an_op_with_a_cost_may_take_a_dtype_as_a_class():
    @sw.op(spmd=sw.Factors("... -> ..."))
    def converted(x: sw.Meta, dtype: type) -> sw.Meta:
        return sw.Meta(x.shape, dtype)

    converted.kernel("cpu")(lambda x, dtype, out: np.copyto(out, x))
    converted.cost(lambda x, dtype, out: x.size * np.dtype(dtype).itemsize)
    assert dry_run(lambda: converted(sw.ones(3), np.float64), ranks=1, rank=0).work.flops == 24
