"""Running the scripts of examples/ with few launches, since starting a job costs more than a short run does."""

import importlib
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
from threadpoolctl import threadpool_limits

from support.launching import ROOT, succeeds

IN_TURN = """
import importlib, json, sys
import shardwise as sw
sys.path.insert(0, {folder!r})
example = importlib.import_module({name!r})
{prelude}
for arguments in json.loads(sys.argv[1]):
    sys.argv = [example.__file__, *arguments]
    example.main()
    if sw.get_rank() == 0:
        print(end="\\f", flush=True)
"""


def _call_main(name, arguments, out, err):
    with mock.patch("sys.argv", [f"{name}.py", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        main = importlib.import_module(name).main
        with threadpool_limits(1):  # beside other tests, BLAS's threads would mostly spin waiting for each other
            main()


def run_here(name, *arguments):
    """Run an example in this process, and return what it has printed."""
    _call_main(name, arguments, out := io.StringIO(), io.StringIO())
    return out.getvalue()


def refusal(name, *arguments):
    """The one line with which an example exits, before it has printed anything else."""
    with pytest.raises(SystemExit) as raised:
        _call_main(name, arguments, printed := io.StringIO(), printed)
    (line,) = raised.value.code.splitlines()
    assert line.startswith(f"{name}.py: error: ") and not printed.getvalue(), (line, printed.getvalue())
    return line


def in_turn(name, runs, prelude=""):
    """Python's arguments for a job that runs an example once for each list of arguments. `prelude` may patch it."""
    program = IN_TURN.format(folder=str(ROOT / "examples"), name=name, prelude=prelude)
    return "-c", program, json.dumps([[*map(str, arguments)] for arguments in runs])


def run_in_turn(name, runs, ranks, prelude=""):
    """What each run prints in that job. On one rank, they run in this process and without the prelude."""
    if ranks == 1:
        return [run_here(name, *arguments) for arguments in runs]
    *printed, rest = succeeds(*in_turn(name, runs, prelude), ranks=ranks, warm=True).stdout.split("\f")
    assert len(printed) == len(runs) and not rest
    return printed


def read_log(path):
    """Without a last line that is still being written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def losses_in(path):
    return [entry["loss"] if "loss" in entry else entry["val_loss"] for entry in read_log(path)]
