"""Plugins found through entry points, each case in a process of its own."""

import shutil
import sys
import textwrap

import pytest
from support.launching import ROOT, run_python, succeeds

PRELUDE = """
import numpy as np
import shardwise as sw

def constant(name, value, **options):
    def function(x: sw.Meta) -> sw.Meta: ...
    function.__name__ = name
    op = sw.op(spmd=sw.Factors("... -> ..."), samples=[((2,),)], **options)(function)
    op.kernel("cpu")(lambda x, out: out.fill(value))
    return op
"""


def provides(*calls):
    return f"@sw.hookimpl\ndef register_ops():\n    return [{', '.join(f'constant({call})' for call in calls)}]\n"


def install(folder, **plugins):
    """What pip leaves behind: a module, and metadata with its entry point."""
    for name, source in plugins.items():
        metadata = folder / f"{name}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[shardwise]\n{name} = {name}\n")
        (folder / f"{name}.py").write_text(PRELUDE + textwrap.dedent(source))
    return {"PYTHONPATH": str(folder)}


def test_faulty_plugins_are_named_and_the_rest_work(tmp_path):
    env = install(
        tmp_path,
        a_bad_sample=provides("'unsound', 0")
        + """
@sw.hookimpl
def extend_ops(ops):
    ops.unsound.rule(sw.Factors("a b -> a b"), override=True)
    ops.good.kernel("cpu", dtypes=["float32"], override=True)(lambda x, out: out.fill(-1))
""",
        a_good=provides("'good', 1"),
        b_extender="""
            @sw.hookimpl
            def extend_ops(ops):
                ops.good.kernel("cpu", dtypes=["int64"], override=True)(lambda x, out: out.fill(2))
        """,
        bad_rule="""
            @sw.hookimpl
            def extend_ops(ops):
                ops.good.rule(lambda x: x.shap, override=True)
        """,
        broken="import a_library_that_is_missing",
        clashing=provides("'lost', 2", "'good', 2"),
        dangling=provides("'dangles', 3, backward='nowhere'"),
        exiting="raise SystemExit(3)",
        misspelt="@sw.hookimpl\ndef register_op(): return []",
        undecorated="def register_ops(): return []",
        wrong_argument="@sw.hookimpl\ndef extend_ops(registry): pass",
        wrong_kernel="constant('bad', 4).kernel('cuda')(lambda y, out: None)",
    )
    program = """
import shardwise as sw
print(sw.ops.good(1.0).item(), sw.ops.good(1).item(), {"lost", "dangles"} & set(dir(sw.ops)))
sw.ops.bad
"""
    result = run_python("-c", program, env=env)
    assert result.stdout == "1.0 2 set()\n"
    for message in (
        "plugin a_bad_sample was not loaded: DeclarationError: op unsound of a_bad_sample: rule: it fails",
        "plugin bad_rule was not loaded: DeclarationError: op good of a_good: rule: it fails",
        "plugin broken was not loaded: ModuleNotFoundError",
        "plugin clashing was not loaded: DeclarationError: op good of clashing: name: a_good has taken it",
        "plugin dangling was not loaded: DeclarationError: op dangles of dangling: backward: no op is named 'nowhere'",
        "plugin exiting was not loaded: SystemExit",
        "plugin misspelt was not loaded: TypeError: hook: there is none named 'register_op'",
        "plugin undecorated was not loaded: TypeError: hook: it implements none",
        "plugin wrong_argument was not loaded: PluginValidationError",
        "plugin wrong_kernel was not loaded: DeclarationError: op bad of wrong_kernel: kernel: its parameters",
    ):
        assert result.stderr.count(message) == 2  # in a warning, and as a hint when an op is missing
    assert run_python("-m", "shardwise", "check", "good", env=env).returncode == 0


@pytest.mark.parametrize(
    "first", ["import shardwise", "import eager", "import a_extender", "import shardwise; shardwise.ops.add"]
)
def test_the_order_of_imports_makes_no_difference(tmp_path, first):
    env = install(
        tmp_path,
        a_extender="""
            @sw.hookimpl
            def extend_ops(ops):
                ops.eager.kernel("cpu", dtypes=["int64"], override=True)(lambda x, out: out.fill(9))
        """,
        b_overrider=provides("'replaced', 5, override=True"),
        eager="TWO = (sw.ones(()) + 1).item()  # looks an op up while it is being imported\n"
        + provides("'eager', TWO", "'replaced', 0"),
    )
    program = f"""{first}
import shardwise as sw
print(sw.ops.eager(1.0).item(), sw.ops.eager(1).item(), sw.ops.replaced(1).item())
"""
    assert succeeds("-W", "error", "-c", program, env=env).stdout == "2.0 9 5\n"


def test_ranks_with_different_plugins_are_told(tmp_path):
    install(tmp_path, extra=provides("'rare', 1"))
    program = f"""
import sys, shardwise as sw
if sw.get_rank() == 1:
    sys.path.append({str(tmp_path)!r})
print(sw.ones(3, mesh=sw.init_mesh(x=-1), placements=[sw.Shard(0)]).sum().item())
"""
    result = run_python("-c", program, ranks=3, timeout=60)
    assert result.returncode != 0 and not result.stdout.startswith("3")
    assert "the ranks have different plugins: extra 1.0 (rare) only on rank(s) [1]" in result.stderr


def test_the_command_names_a_factor_that_it_could_not_split(tmp_path):
    source = provides("'narrow', 1") + "@sw.hookimpl\ndef extend_ops(ops):\n    ops.narrow.samples = [((1,),)]"
    output = succeeds("-m", "shardwise", "check", "narrow", env=install(tmp_path, narrow=source)).stdout
    assert output.startswith("ok") and "factor '...' was never split" in output


def test_the_command_fails_on_a_wrong_plugin(tmp_path):
    source = (
        provides("'fine', 1")
        + "\n@sw.hookimpl\ndef extend_ops(ops):\n    ops.fine.rule(sw.Factors('... -> ...', linear='x'), override=True)"
    )
    result = run_python("-m", "shardwise", "check", "--plugin", "wrong", env=install(tmp_path, wrong=source))
    assert result.returncode == 1
    assert result.stdout.startswith("FAILED  fine: its rule is wrong") and result.stdout.endswith(
        "0 passed, 1 failed\n"
    )


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Both example packages, installed by pip into a scratch folder."""
    scratch = tmp_path_factory.mktemp("plugins")
    sources = shutil.copytree(ROOT / "examples" / "plugins", scratch / "sources")
    succeeds("-m", "pip", "install", "--no-deps", "--target", scratch / "site", *sorted(sources.iterdir()))
    return {"PYTHONPATH": str(scratch / "site")}


@pytest.mark.slow
@pytest.mark.xdist_group("examples")
def test_the_example_packages_are_listed_and_pass_the_checker(examples):
    command = shutil.which("shardwise", path=sys.prefix + "/bin")
    listed = succeeds(command, "ops", env=examples).stdout
    assert {("custom_relu", "custom_relu"), ("add_rms_norm", "add_rms_norm")} <= {
        tuple(row.split()[:2]) for row in listed.splitlines()
    }
    assert "first and second derivatives" in succeeds(command, "check", "custom_relu", env=examples).stdout


@pytest.mark.slow
@pytest.mark.xdist_group("examples")
def test_the_example_packages_cuda_kernels_equal_their_cpu_references(examples):
    for plugin, count in (("custom_relu", 3), ("add_rms_norm", 2)):
        command = ("-m", "shardwise", "check", "--device", "cuda", "--plugin", plugin)
        assert succeeds(*command, env=examples | {"NUMBA_ENABLE_CUDASIM": "1"}).stdout.count("CUDA kernels") == count


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2, 3, 4])
@pytest.mark.xdist_group("examples")
def test_the_example_packages_pass_their_own_tests(examples, ranks):
    result = succeeds("-m", "pytest", "-q", "examples/plugins", ranks=ranks, env=examples)
    assert result.stdout.count(" passed") == (ranks or 1)
