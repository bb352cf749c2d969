"""The examples in the documentation run, and print what their page shows.

| block     | how it is checked                                                                                  |
|-----------|----------------------------------------------------------------------------------------------------|
| `python`  | those of a page are one script, `<page>.py`, which runs on 4 ranks in a folder of its own           |
| `text`    | after such a block, it is what rank 0 prints                                                       |
| any       | one whose first line is a comment such as `# train.py` is a file in that folder                    |
| `console` | each `$ command` runs in that folder, and prints what follows it. `# fails` marks one that must fail |

In output, a line `...` stands for any lines, and the times in a trace are ignored.
"""

import re
import shlex
from itertools import pairwise

import pytest
from support.launching import ROOT, run_python, succeeds

import shardwise as sw
from shardwise import kernels, models, scripting

# One job runs every page's script, since starting the ranks costs more than most examples do.
RUN_SCRIPTS = """
import contextlib, os, runpy, sys
import shardwise as sw

for script in sys.argv[1:]:
    os.chdir(os.path.dirname(script))
    sw.manual_seed(0)
    with open(f"rank{sw.get_rank()}.out", "w") as out, contextlib.redirect_stdout(out):
        runpy.run_path(os.path.basename(script), run_name="__main__")
"""


class Page:
    def __init__(self, path):
        self.name = path.stem.lower()
        self.script, self.outputs, self.files, self.sessions = "", [], {}, []
        blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", path.read_text())
        for language, text in blocks:
            if file := re.match(r"# ([\w-]+\.\w+)\n", text):
                self.files[file[1]] = text
            elif language == "python":
                self.script += text
            elif language == "console":
                self.sessions.append(text)
        for (before, code), (language, text) in pairwise(blocks):
            if (before, language) == ("python", "text") and code in self.script:
                self.outputs.append(text)

    def write(self, folder):
        for name, text in self.files.items():
            (folder / name).write_text(text)
        if self.script:
            (folder / f"{self.name}.py").write_text(self.script)
        (folder / "examples").symlink_to(ROOT / "examples")
        return folder


PAGES = [Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]]
WITH_SCRIPTS = [page for page in PAGES if page.script]


def pattern_of(shown):
    return ".*".join(map(re.escape, re.split(r"(?m)^ *\.\.\.\n", timeless(shown))))


def timeless(text):
    """Without the last two columns of a trace."""
    return re.sub(r"(?m) +ms +waiting$|(?<=B) +\d+\.\d\d +\d+\.\d\d$", "", text)


def run_command(line, folder):
    words, env, ranks = shlex.split(line, comments=True), {}, None
    while "=" in words[0]:
        name, _, env[name] = words.pop(0).partition("=")
    if words[:2] == ["mpiexec", "-n"]:
        ranks, words = int(words[2]), words[3:]
    arguments = {"python": words[1:], "shardwise": ["-m", *words]}[words[0]]
    return run_python(*arguments, ranks=ranks, warm=True, cwd=folder, env=env)


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """What rank 0 prints for each page."""
    folders = {page.name: page.write(tmp_path_factory.mktemp(page.name)) for page in WITH_SCRIPTS}
    succeeds("-c", RUN_SCRIPTS, *(folder / f"{name}.py" for name, folder in folders.items()), ranks=4, warm=True)
    return {name: (folder / "rank0.out").read_text() for name, folder in folders.items()}


@pytest.mark.xdist_group("printed")
@pytest.mark.parametrize("page", WITH_SCRIPTS, ids=lambda page: page.name)
def test_a_script_runs_and_prints_what_its_page_shows(page, printed):
    in_order = ".*".join(map(pattern_of, page.outputs))
    assert re.search(in_order, timeless(printed[page.name]), re.DOTALL), printed[page.name]


@pytest.mark.parametrize("page", [page for page in PAGES if page.sessions], ids=lambda page: page.name)
def test_a_command_prints_what_its_page_shows(page, tmp_path):
    page.write(tmp_path)
    for step in re.split(r"(?m)^\$ ", "".join(page.sessions).replace("\\\n", ""))[1:]:
        line, _, shown = step.partition("\n")
        result = run_command(line, tmp_path)
        output = (result.stdout + result.stderr).replace(f"{tmp_path}/", "")
        assert bool(result.returncode) == line.endswith("# fails"), output
        assert re.fullmatch(pattern_of(shown), timeless(output), re.DOTALL), output


@pytest.mark.xdist_group("printed")
def test_the_readme_script_learns_the_same_alone_as_on_four_ranks(printed):
    outputs = succeeds("-c", Page(ROOT / "README.md").script, warm=True).stdout, printed["readme"]
    alone, together = ([float(loss) for loss in output.split()] for output in outputs)
    assert together == pytest.approx(alone, abs=1.001e-3)
    assert alone[-1] < alone[0] / 3


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_plugin_tutorial(tmp_path):
    module, project = (Page(ROOT / "docs/plugins.md").files[name] for name in ("row_scale.py", "pyproject.toml"))
    (failure,) = (text for text in blocks("docs/plugins.md", "text") if text.startswith("FAILED"))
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
    assert "layouts" in succeeds("-c", module + "print(sw.testing.check_op(running_sum))", warm=True).stdout


def test_the_ops_page_names_every_function():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "ops.md").read_text()))
    homes = {name: getattr(getattr(sw, name), "__module__", "") for name in sw.__all__}
    math = {name for name, home in homes.items() if re.search(r"_functions\.(?!creation|random|placing)", home)}
    assert len(math) > 100 and math | set(sw.nn.functional.__all__) <= named


@pytest.mark.slow
def test_the_built_reference_has_every_public_name(tmp_path):
    succeeds("-m", "mkdocs", "build", "--no-strict", "--site-dir", tmp_path)
    pages = "".join(page.read_text() for page in tmp_path.glob("api/*.html"))
    modules = (sw, sw.nn, sw.nn.functional, sw.optim, sw.testing, sw.core, sw.dist, kernels, models, scripting)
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
