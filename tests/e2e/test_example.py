import json
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.launching import run_python, succeeds

EXAMPLE = "examples/train_moe.py"


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("naïve\r\n".join(topics.values()).encode()[:8000])
    return path


def train(text, ranks, *options):
    log = text.with_name("log.jsonl")
    result = succeeds(EXAMPLE, "--data", text, "--log", log, *options, ranks=ranks)
    return result, [json.loads(entry) for entry in log.read_text().splitlines()]


def test_any_number_of_ranks_gives_the_same_losses(text):
    runs = []
    for ranks in (None, 2, 3, 5):
        result, log = train(text, ranks, "--steps", 12, "--seed", 3)
        assert [entry.get("step") for entry in log] == [*range(1, 13), None]
        assert result.stdout.count("load per expert") == result.stdout.count("sample") == 1
        assert "tokens/s" in result.stderr
        runs.append([entry["loss"] for entry in log[:-1]] + [log[-1]["val_loss"]])
    np.testing.assert_allclose(runs[1:], [runs[0]] * 3, rtol=0, atol=1e-3)
    assert runs[0][-1] < 4 < 5 < runs[0][0]


@pytest.mark.slow
def test_any_mesh_and_any_zero_stage_give_the_same_losses(text):
    runs = [
        [entry.get("loss") or entry["val_loss"] for entry in train(text, ranks, "--steps", 4, *options.split())[1]]
        for ranks, options in [
            (None, ""),
            (4, "--mesh dp=2,ep=2 --zero"),
            (4, "--mesh sp=2,tp=-1"),
            (3, "--mesh tp=3,dp=1"),
            (2, "--zero 1"),
        ]
    ]
    np.testing.assert_allclose(runs[1:], [runs[0]] * 4, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("dp=3", "do not fit the job's 2"),
        ("pp=2", "some of dp, ep"),
        ("dp=1,dp=2", "each once"),
        ("tp=2 --zero 1", "add dp"),
    ],
)
def test_an_unusable_mesh_gets_one_line(options, message):
    result = run_python(EXAMPLE, "--mesh", *options.split(), ranks=2, timeout=60)
    (only_line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and message in only_line


def test_the_shortest_text_and_any_bytes(text):
    text.write_bytes(np.random.default_rng(0).bytes(650))
    result, log = train(text, 2, "--steps", 1)
    assert np.isfinite(log[-1]["val_loss"])
    assert all(character.isprintable() or character in "\n\t" for character in result.stdout)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "is empty"), (b"x" * 649, "too short: it has 649 bytes")]
)
@pytest.mark.parametrize("ranks", [None, 2])
def test_an_unusable_file_gets_one_line(tmp_path, content, message, ranks):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    result = run_python(EXAMPLE, "--data", path, ranks=ranks, timeout=60)
    assert result.returncode == 1
    (only_line,) = (result.stdout + result.stderr).splitlines()
    assert message in only_line and str(path) in only_line


def test_the_log_cannot_overwrite_the_text(text):
    before = text.read_bytes()
    assert run_python(EXAMPLE, "--data", text, "--log", text, timeout=60).returncode == 1
    assert text.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["switch", "gshard"])
def test_gates_and_drops_do_not_depend_on_the_mesh(text, gate):
    options = ("--steps", 3, "--gate", gate, "--capacity-factor", 0.8)
    (result, alone), (_, split) = train(text, None, *options), train(text, 3, *options, "--mesh", "sp=3")
    assert [entry["dropped"] for entry in alone[:-1]] == [entry["dropped"] for entry in split[:-1]]
    assert alone[0]["dropped"] > 0 and "dropped" in result.stdout
    assert alone[-1]["val_loss"] == pytest.approx(split[-1]["val_loss"], abs=1e-3)


def test_the_dgc_example(text):
    plot, log = text.with_name("plot.svg"), text.with_name("log.jsonl")
    result = succeeds("examples/train_dgc.py", "--data", text, "--steps", 20, "--plot", plot, "--log", log, ranks=2)
    points = [json.loads(entry) for entry in log.read_text().splitlines()]
    dense, dgc = ([point for point in points if point["run"] == name] for name in ("dense", "dgc"))
    assert dgc[-1]["val_loss"] < dgc[0]["val_loss"] and dgc[-1]["bytes_sent"] < dense[-1]["bytes_sent"] / 10
    assert "501x fewer bytes" in result.stdout and plot.read_text().startswith("<?xml")


def test_the_plot_shows_the_loss_and_the_load(text):
    train(text, 2, "--steps", 2, "--plot", plot := text.with_name("run.svg"))
    assert all(label in plot.read_text() for label in ("validation, at the end", "layer 1", "dropped"))
    for bad in (text.with_name("run.txt"), text.parent / "absent" / "run.png"):
        result = run_python(EXAMPLE, "--plot", bad)
        assert result.returncode and "error: --plot" in result.stderr and "training" not in result.stderr
