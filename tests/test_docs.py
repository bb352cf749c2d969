"""The code in the documentation runs."""

import re

from launching import ROOT, run_python, succeeds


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
