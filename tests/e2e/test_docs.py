"""The code in the documentation runs."""

import re

import pytest
from support.launching import ROOT, run_python, succeeds

import shardwise as sw


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_script_learns_the_same_on_one_rank_and_on_three():
    (script,) = blocks("README.md", "python")
    alone, together = ([float(loss) for loss in succeeds("-c", script, ranks=n).stdout.split()] for n in (None, 3))
    assert all(abs(a - b) <= 1e-3 for a, b in zip(alone, together, strict=True))
    assert alone[-1] < alone[0] / 3


def test_the_plugin_tutorial(tmp_path):
    (module,), (project,), (failure,) = (blocks("docs/plugins.md", language) for language in ("python", "toml", "text"))
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    (source / "row_scale.py").write_text(module)
    (source / "pyproject.toml").write_text(project)
    succeeds("-m", "pip", "install", "--target", site, source)
    check, env = ("-m", "shardwise", "check", "row_scale"), {"PYTHONPATH": str(site)}
    assert "first and second derivatives" in succeeds(*check, env=env).stdout
    (site / "row_scale.py").write_text(module.replace(', whole="c"', ""))
    assert run_python(*check, env=env).stdout == failure


def test_the_collective_op_of_the_reference():
    (module,) = blocks("docs/plugin-reference.md", "python")
    assert "layouts" in succeeds("-c", module + "print(sw.testing.check_op(running_sum))").stdout


def test_the_code_of_the_parallelism_page():
    zero, pipeline, pieces = blocks("docs/parallelism.md", "python")
    setup = """
import numpy as np, shardwise as sw
from shardwise import nn, optim
from shardwise.nn import functional as F
mesh, model, front, back = sw.init_mesh(dp=-1), nn.Linear(2, 2), nn.Embedding(5, 8), nn.Linear(8, 5)
samples = [(i % 5, i % 5) for i in range(20)]
"""
    checks = """
assert model.weight.placements == [sw.Shard(0)] and loss.item() > 0
assert row_sums(sw.ones((1, 3), mesh=mesh["dp"])).tolist() == [3]
"""
    succeeds("-c", setup + zero + pipeline + pieces + checks, ranks=4)


def test_the_ops_page_names_every_function():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "ops.md").read_text()))
    homes = {name: getattr(getattr(sw, name), "__module__", "") for name in sw.__all__}
    math = {name for name, home in homes.items() if re.search(r"_functions\.(?!creation|random|placing)", home)}
    assert len(math) > 100 and math | set(sw.nn.functional.__all__) <= named


def test_the_code_of_the_moe_and_optimizer_pages():
    script = "\n".join(
        [
            "import numpy as np, shardwise as sw",
            "from shardwise import nn, optim",
            *blocks("docs/moe.md", "python"),
            *blocks("docs/optimizers.md", "python"),
        ]
    )
    succeeds("-c", script + "assert back.shape == tokens.shape and scaler.get_scale() > 0", ranks=2)


def test_the_report_of_the_failures_page(tmp_path):
    (script,), (report,) = blocks("docs/failures.md", "python"), blocks("docs/failures.md", "text")
    (tmp_path / "train.py").write_text("import shardwise as sw\n" + script)
    assert report in run_python(tmp_path / "train.py", ranks=3, timeout=120).stderr.replace(f"{tmp_path}/", "")


def test_the_code_of_the_checkpoints_page(tmp_path):
    setup = """
import shardwise as sw
mesh = sw.init_mesh(dp=-1)
model, loader = sw.shard_layer(sw.nn.Linear(2, 2), mesh), sw.shard_dataloader(range(9), mesh, batch_size=2)
optimizer = sw.optim.AdamW(model.parameters())
schedule = sw.optim.WarmupSchedule(optimizer, 3)
"""
    succeeds("-c", setup + blocks("docs/checkpoints.md", "python")[0], ranks=2, cwd=tmp_path)
    assert (tmp_path / "run" / "latest" / "manifest.json").exists()


def test_the_code_of_the_cuda_page():
    setup = "import shardwise as sw\nfrom shardwise import nn\nmesh = sw.init_mesh(dp=-1)\n"
    script = setup + blocks("docs/cuda.md", "python")[0] + "assert model.weight.grad.device == 'cuda'"
    succeeds("-c", script, env={"NUMBA_ENABLE_CUDASIM": "1"})


def test_the_tutorial_gets_one_loss_three_ways(tmp_path):
    steps, (drawing,) = blocks("docs/tutorial.md", "python"), blocks("docs/tutorial.md", "text")
    output = succeeds("-c", "\n".join(steps), ranks=4, cwd=tmp_path).stdout
    alone, *together, resumed = map(float, re.findall(r"loss (\S+)", succeeds("-c", steps[0]).stdout + output))
    assert together == pytest.approx([alone] * 3, abs=2e-4) and resumed < alone < 0.1
    assert drawing in output and re.search(r"exp +all_reduce +tp", output)


def test_the_output_of_the_debugging_page(tmp_path):
    def timeless(text):
        return re.sub(r" +(ms|\d+\.\d\d)\b| +waiting", "", text)

    for name, script in zip(("job.py", "centre.py"), blocks("docs/debugging.md", "python"), strict=True):
        (tmp_path / name).write_text(script)
    traced, compared = blocks("docs/debugging.md", "text")
    assert timeless(succeeds("job.py", ranks=4, cwd=tmp_path).stdout) == timeless(traced)
    assert run_python("-m", "shardwise", "compare", "-n", 3, "centre.py", cwd=tmp_path).stdout == compared


def test_the_plan_of_the_planning_page():
    (command,), (plan,) = blocks("docs/planning.md", "sh"), blocks("docs/planning.md", "text")
    assert succeeds("-m", *command.replace("\\\n", "").split()).stdout == plan


@pytest.mark.slow
def test_the_built_reference_has_every_public_name(tmp_path):
    succeeds("-m", "mkdocs", "build", "--no-strict", "--site-dir", tmp_path)
    pages = "".join(page.read_text() for page in tmp_path.glob("api/*.html"))
    modules = (sw, sw.nn, sw.nn.functional, sw.optim, sw.testing, sw.core, sw.dist)
    names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    names |= {f"shardwise.Tensor.{name}" for name in dir(sw.Tensor) if name[0] != "_" and name != "data"}
    names -= {module.__name__ for module in modules} | {"shardwise.core.Tensor"}  # each has a page of its own
    assert names <= set(re.findall(r'id="(shardwise[\w.]*)"', pages))
    for compiled_or_generated in (sw.Tensor.detach, sw.Tensor.shape, sw.tanh):
        assert compiled_or_generated.__doc__ in pages
    assert not re.findall(r'(?:src|<link [^>]*href)="(?:https?:)?//.*', pages), "it must load nothing from other hosts"
    ops = set(re.findall(r"(?m)^([a-z]\w*) +shardwise\.", succeeds("-m", "shardwise", "ops").stdout))
    assert "adam_" in ops and ops <= set(re.findall(r'<h3 id="(\w+)"', (tmp_path / "op-reference.html").read_text()))


def test_the_links_of_the_top_level_pages_lead_somewhere():
    """`make docs` checks those under docs/."""
    for page in ROOT.glob("*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]+)#?([\w-]*)\)", page.read_text()):
            assert (ROOT / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", (ROOT / target).read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], page
