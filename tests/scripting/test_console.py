"""Flags, errors and progress: every rank acts, and rank 0 speaks."""

import io

import pytest
from support.helpers import RANK, WORLD

from shardwise import scripting

pytestmark = pytest.mark.ranks


def test_an_expected_error_becomes_one_line_and_any_other_passes(fails):
    with fails("--size: too large by 3"), scripting.fail_on(OSError, ValueError, prefix="--size: "):
        raise ValueError("too large\n  by 3")
    with pytest.raises(KeyError), scripting.fail_on(ValueError):
        raise KeyError


@pytest.mark.parametrize(("encoding", "expected"), [("utf-8", "é?[2J\n\t\ufffd"), ("ascii", "??[2J\n\t?")])
def test_printable(monkeypatch, encoding, expected):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert scripting.printable("é\x1b[2J\r\n\t".encode() + b"\xff") == expected
    assert scripting.printable("a\x07") == "a?"
    assert scripting.printable("\u202e\x9b\xa0\u3000\u200d") == (
        "??\xa0\u3000\u200d" if encoding == "utf-8" else "?????"
    )


def test_progress_is_drawn_once_with_the_rate_since_the_last_report(monkeypatch):
    monkeypatch.setattr("shardwise.scripting._console.perf_counter", iter([10, 11, 11.5]).__next__)
    with scripting.Progress(range(2), "training", file=(drawn := io.StringIO())) as bar:
        for step in bar:
            bar.report(f"loss {step}", tokens=1000)
    if RANK == 0:
        assert "2/2" in drawn.getvalue() and "loss 1, 2,000 tokens/s" in drawn.getvalue()
    else:
        assert drawn.getvalue() == ""


@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [
        (["--help"], 0, ["One.\n  Two.", "how long (default: 0)", "go on\n", "where\n"]),
        (["--steps", "x"], 2, ["invalid int value: 'x'"]),
    ],
)
def test_help_and_usage_errors_are_printed_once(capsys, flags, status, expected):
    parser = scripting.ArgumentParser(description="One.\n  Two.")
    parser.add_argument("--steps", type=int, default=0, help="how long")
    parser.add_argument("--resume", action="store_true", help="go on")
    parser.add_argument("--log", help="where")
    with pytest.raises(SystemExit) as raised:
        parser.parse_args(flags)
    printed = "".join(capsys.readouterr())
    assert raised.value.code == status
    assert all(words in printed for words in expected) if RANK == 0 else printed == ""


def test_a_mesh_has_the_named_axes_in_their_order():
    mesh = scripting.parse_mesh(" tp = 1, dp=-1", axes=["dp", "ep", "tp"])
    assert (list(mesh.dim_names), list(mesh.shape)) == (["tp", "dp"], [1, WORLD])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *[(text, "some of dp, tp, each once, as in dp=2,tp=2") for text in ("", "dp", "pp=1", "dp=1,dp=-1", "dp=1.5")],
        ("dp=0", "positive size"),
        (f"dp={WORLD + 1}", f"do not fit the job's {WORLD}"),
    ],
    ids=range(7),
)
def test_an_unusable_mesh(fails, text, words):
    with fails(words):
        scripting.parse_mesh(text, axes=["dp", "tp"])
