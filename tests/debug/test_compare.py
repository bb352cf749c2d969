"""`shardwise compare`."""

import textwrap

import pytest
from support.launching import run_python, started
from support.warm import warm_python

START = """\
import numpy as np, shardwise as sw
mesh = sw.init_mesh(dp=-1)
x = sw.shard_tensor(np.arange(1.0, 21).reshape(5, 4), mesh, [sw.Shard(0)], requires_grad=True)
"""
# The command starts both runs with `sys.executable`.
WITH_ANOTHER_PYTHON = """
import sys
from shardwise._cli.main import main
sys.executable = sys.argv[1]
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def compare(tmp_path):
    def run(body, *options):
        (tmp_path / "script.py").write_text(START + textwrap.dedent(body).lstrip("\n"))
        command = warm_python(ranks=3), "compare", "-n", 3, *options, "script.py"
        result = run_python("-c", WITH_ANOTHER_PYTHON, *command, warm=True, cwd=tmp_path, timeout=300)
        return result.returncode, result.stdout + result.stderr

    return run


@pytest.mark.slow
def test_the_example_agrees_with_itself():
    arguments = "examples/train_moe.py", "--steps", 3, "--mesh", "tp=-1,ep=1", "--zero", 1
    result = run_python("-m", "shardwise", "compare", "-n", 3, "--most-mib", 150, *arguments)
    assert result.returncode == 0 and int(result.stdout.split()[1]) > 400, result.stdout + result.stderr
    assert "stopped after 150.0 MiB" in result.stdout


def test_float32_values_may_carry_the_rounding_of_16_bit_ones(compare):
    script = """
        nudge = 1 + 0.01 * (mesh.size > 1)
        h = x.astype("bfloat16") * nudge if {} else x
        (h.astype("float32") * nudge).sum()
    """
    assert [compare(script.format(is_narrow))[0] for is_narrow in (True, False)] == [0, 1]


def test_sums_logging_on_one_rank_and_local_work_are_no_difference(compare):
    status, text = compare("""
        total = lambda y: y.sum(0)
        if sw.get_rank() == 0:
            print(total(sw.ones((2, 2))), total(x))
        doubled = sw.dtensor_from_local(x.to_local() * 2, mesh, [sw.Shard(0)])
        (total(doubled - doubled.mean(0)) / 0.1).sum().backward()
        """)
    assert status == 0 and "agree between 1 rank and 3" in text, text


def test_the_stages_of_a_pipeline_are_told_apart(compare):
    status, text = compare("""
        stages = [sw.shard_layer(sw.nn.Linear(4, 4), mesh[i % mesh.size :][:1]) for i in range(3)]
        pipeline = sw.Pipeline(stages, sw.nn.functional.mse_loss, micro_batches=2)
        pipeline.step(*np.random.default_rng(0).random((2, 5, 4), "f"))
        sw.optim.SGD(pipeline.parameters(), 0.1).step()
        """)
    assert status == 0 and int(text.split()[1]) > 25 and "counterpart" not in text, text


@pytest.mark.slow
def test_a_hang_shows_and_ends_with_the_command(tmp_path):
    (script := tmp_path / "script.py").write_text(START + "import time; time.sleep(200 * sw.get_rank()); x.numpy()")
    with started("-m", "shardwise", "compare", "-n", 2, script, timeout=100, env={"TMPDIR": str(tmp_path)}) as process:
        assert "for rank 1, in all_gather" in process.stderr.readline()
        process.terminate()
        assert process.wait(60) == 128 + 15 and not [*tmp_path.glob("shardwise-*")]


def test_it_names_the_line_of_a_local_mean(compare):
    status, text = compare("""
        y = x * 2
        local = y.to_local()
        z = sw.dtensor_from_local(local - local.mean(0), mesh, [sw.Shard(0)])
        (z + 1).sum().item()
        """)
    assert status == 1 and "script.py:6: dtensor_from_local is the first to differ" in text, text
    assert "20 of 20 element(s) differ; at [0, 0], 1 rank gives -16, and 3 ranks give -4" in text


def test_one_replica_that_differs_is_found_though_the_guard_ends_the_job(compare):
    status, text = compare("""
        y = sw.ones(3, mesh=mesh) * (1.0 + (sw.get_rank() == 2))
        (y.sum() * x).sum().item()
        """)
    assert status == 1 and "script.py:4: multiply" in text and "(the replica of rank 2) give 2" in text, text


def test_a_wrong_gradient_of_a_plugin(compare):
    status, text = compare("""
        @sw.op(spmd=sw.Factors("... -> ..."))
        def double(x: sw.Meta) -> sw.Meta:
            return x
        double.kernel("cpu")(lambda x, out: np.multiply(x, 2, out))
        double.grad(lambda grad: grad * 2 / sw.get_world_size())
        double(x).sum().backward()
        """)
    assert status == 1 and "script.py:9: the gradient for x of double is the first" in text, text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "options", "status", "words"),
    [
        ("sw.zeros(sw.get_world_size())", (), 1, "1 rank gives float32[1], and 3 ranks give float32[3]"),
        ("x * (1 + 1e-6 * sw.get_world_size())", (), 1, "multiply"),
        ("x * (1 + 1e-6 * sw.get_world_size())", ("--tolerance", 1e-4), 0, "agree"),
        ("x + 1 if sw.get_world_size() == 1 else 0; -x", (), 0, "1 on 1 rank had no counterpart, the first add at"),
        (
            "y = x if sw.get_world_size() == 1 else x / 3; -y",
            (),
            1,
            "1 on 3 ranks had no counterpart, the first divide",
        ),
        ("sw.nn.functional.softmax(x + sw.triu(x * 0 - 1e12, 1), int(sw.get_world_size() > 1))", (), 1, "softmax is"),
        ("x.sum().backward(); sw.optim.SGD([x], 1e-12 * sw.get_world_size()).step()", (), 1, "learning_rate is 1e-12"),
        ("x.sum().backward(); sw.get_world_size() > 1 or sw.optim.SGD([x], 1).step()", (), 1, "in only one run"),
        ("-sw.ones(4, mesh=sw.init_mesh(dp=-1, tp=3)); sw.ones(2) * (sw.get_rank() + 2)", (), 0, "agree"),
        ("-x; assert sw.get_world_size() == 1, 'oops'", (), 2, "AssertionError: oops"),
        ("1 / 0", (), 2, "on one rank the script fails"),
        ("", (), 2, "nothing was compared"),
        ("", ("--launcher", "absent-launcher"), 2, "no 'absent-launcher' on the PATH"),
    ],
)
def test_other_endings(compare, body, options, status, words):
    found, text = compare(body, *options)
    assert found == status and words in text, text
