"""examples/train_moe.py and examples/train_dgc.py."""

import re
import shlex
from pydoc_data.topics import topics

import numpy as np
import pytest
import train_moe
from support.examples import losses_in, read_log, refusal, run_here, run_in_turn
from support.launching import ROOT, run_python, succeeds

EXAMPLE = "examples/train_moe.py"
# The default model with an eighth of its context, which makes the steps and the sample that much cheaper.
SHORT = train_moe.SIZES["small"]._replace(context=8)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("naïve\r\n".join(topics.values()).encode()[:3000])
    return path


@pytest.fixture
def train(text, monkeypatch):
    """`train(ranks, options, ...)` makes a run with each string of options, and returns each one's output and log."""
    monkeypatch.setitem(train_moe.SIZES, "small", SHORT)

    def train(ranks, *options):
        logs = [text.with_name(f"{ranks}-{number}.jsonl") for number in range(len(options))]
        runs = [["--data", text, "--log", log, *flags.split()] for log, flags in zip(logs, options, strict=True)]
        prelude = f"example.SIZES['small'] = example.{SHORT!r}"
        return [*zip(run_in_turn("train_moe", runs, ranks, prelude), logs, strict=True)]

    return train


def test_any_number_of_ranks_gives_the_same_losses(train):
    runs = []
    for ranks in (1, 2, 3, 5):
        ((printed, log),) = train(ranks, "--steps 12 --seed 3")
        assert [entry.get("step") for entry in read_log(log)] == [*range(1, 13), None]
        assert printed.count("load per expert") == printed.count("sample") == 1
        runs.append(losses_in(log))
    np.testing.assert_allclose(runs[1:], [runs[0]] * 3, rtol=0, atol=1e-3)
    assert runs[0][-1] < 4 < 5 < runs[0][0]


@pytest.mark.slow
def test_any_mesh_and_any_zero_stage_give_the_same_losses(train):
    layouts = {
        1: [""],
        2: ["--zero 1"],
        3: ["--mesh tp=3,dp=1"],
        4: ["--mesh dp=2,ep=2 --zero", "--mesh sp=2,tp=-1"],
    }
    alone, *split = (
        losses_in(log)
        for ranks, options in layouts.items()
        for _, log in train(ranks, *(f"--steps 4 {flags}" for flags in options))
    )
    np.testing.assert_allclose(split, [alone] * 4, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_gates_and_drops_do_not_depend_on_the_mesh(train):
    options = [f"--steps 3 --gate {gate} --capacity-factor 0.8 --mesh sp=-1" for gate in ("switch", "gshard")]
    for (printed, log), (_, other) in zip(train(1, *options), train(3, *options), strict=True):
        alone, split = read_log(log), read_log(other)
        assert [entry["dropped"] for entry in alone[:-1]] == [entry["dropped"] for entry in split[:-1]]
        assert alone[0]["dropped"] > 0 and re.search(r"dropped [1-9]", printed)
        assert alone[-1]["val_loss"] == pytest.approx(split[-1]["val_loss"], abs=1e-3)


def test_a_job_on_the_shortest_text_of_any_bytes_shows_its_progress_and_plots(text):
    text.write_bytes(np.random.default_rng(0).bytes(650))
    log, plot = text.with_name("log.jsonl"), text.with_name("run.svg")
    result = succeeds(EXAMPLE, "--data", text, "--steps", 2, "--log", log, "--plot", plot, ranks=2, warm=True)
    assert np.isfinite(read_log(log)[-1]["val_loss"]) and "tokens/s" in result.stderr
    assert all(character.isprintable() or character in "\n\t" for character in result.stdout)
    assert all(label in plot.read_text() for label in ("validation, at the end", "layer 1", "dropped"))


def test_the_sample_starts_with_the_prompt_of_which_the_model_sees_what_fits(train, monkeypatch):
    seen, forward = [], train_moe.LanguageModel.forward
    monkeypatch.setattr(train_moe.LanguageModel, "forward", lambda m, ids: seen.append(ids.tolist()) or forward(m, ids))
    ((printed, _),) = train(1, "--steps 0 --prompt rather-naïve")
    assert "sample\nrather-naïve" in printed and [[*"r-naïve".encode()]] in seen


@pytest.mark.slow
def test_make_train_recites_its_rhyme(monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments = shlex.split(re.search(r"(?m)^train: ARGS \?= (.*)", (ROOT / "Makefile").read_text())[1])
    sample, rhyme = run_here("train_moe", *arguments).split("sample\n")[1], (ROOT / "examples/rhyme.txt").read_text()
    # Rounding differs between machines, so a slip of the model is allowed for.
    is_in_rhyme = [word in rhyme.split() for word in sample.split()]
    assert len(is_in_rhyme) > 30 and np.mean(is_in_rhyme) > 0.9 and "the house that Jack built" in sample


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--mesh dp=3", "do not fit the job's 1"),
        ("--mesh pp=2", "some of dp, ep"),
        ("--mesh dp=1,dp=2", "each once"),
        ("--mesh tp=1 --zero 1", "add dp"),
        ("--steps -1", "must not be negative"),
        ("--capacity-factor 0", "capacity_factor"),
        ("--capacity-factor nan", "capacity_factor"),
        ("--capacity-factor inf", "capacity_factor"),
        ("--plot run.txt", "error: --plot 'run.txt' must end in"),
        ("--plot absent/run.png", "error: --plot: cannot write"),
        ("--log text.txt", "would overwrite"),
    ],
)
def test_an_unusable_flag_gets_one_line_before_the_training(text, monkeypatch, options, message):
    monkeypatch.chdir(text.parent)
    before = text.read_bytes()
    assert message in refusal("train_moe", "--data", text, "--steps", 1, *options.split())
    assert text.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "is empty"), (b"x" * 649, "too short: it has 649 bytes")],
    ids=["absent", "empty", "short"],
)
def test_an_unusable_file_gets_one_line(tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    line = refusal("train_moe", "--data", path)
    assert message in line and str(path) in line


@pytest.mark.parametrize(
    ("options", "message"), [("--mesh dp=3", "do not fit the job's 2"), ("--data absent.txt", "No such file")]
)
def test_a_job_prints_that_line_once(options, message):
    result = run_python(EXAMPLE, *options.split(), ranks=2, warm=True, timeout=60)
    (only_line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and message in only_line


def test_the_dgc_example(text):
    plot, log = text.with_name("plot.svg"), text.with_name("log.jsonl")
    options = "--data", text, "--steps", 20, "--plot", plot, "--log", log
    result = succeeds("examples/train_dgc.py", *options, ranks=2, warm=True)
    dense, dgc = ([point for point in read_log(log) if point["run"] == name] for name in ("dense", "dgc"))
    assert dgc[-1]["val_loss"] < dgc[0]["val_loss"] and dgc[-1]["bytes_sent"] < dense[-1]["bytes_sent"] / 10
    assert "501x fewer bytes" in result.stdout and plot.read_text().startswith("<?xml")
