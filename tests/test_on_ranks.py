"""Runs the tests that are marked `ranks` again, on real MPI ranks. One job serves all that need its number of ranks.

| ranks | `make test`                              | `make test-slow`                          |
|-------|------------------------------------------|-------------------------------------------|
| 2     |                                          | all, through MPI and not shared memory    |
| 3     | those not marked `slow` or `two_axes`    | the rest                                  |
| 4     | those marked `two_axes`, and not `slow`  | the rest, and some under the full check   |
| 5, 8  |                                          | the few that gain from so many            |
"""

import pytest
from support.launching import ROOT, THROUGH_MPI, succeeds

# Each rank would otherwise import every other test file as well, only to deselect it.
FILES = sorted(path for path in ROOT.glob("tests/*/test_*.py") if "pytest.mark.ranks" in path.read_text())


def passes_on(ranks, *arguments, **env):
    """The output of pytest, once every rank has reported that tests have passed."""
    output = succeeds("-m", "pytest", "-q", *arguments, ranks=ranks, timeout=1500, env=env).stdout
    assert output.count(" passed") == ranks, output
    return output


@pytest.mark.parametrize(
    ("ranks", "marked"),
    [
        (3, "not two_axes and not slow"),
        (4, "two_axes and not slow"),
        pytest.param(4, "not two_axes or slow", marks=pytest.mark.slow),
        pytest.param(3, "two_axes or slow", marks=pytest.mark.slow),
    ],
)
def test_ranks(ranks, marked):
    passes_on(ranks, "-m", f"ranks and ({marked})", *FILES)


@pytest.mark.slow
def test_two_ranks_through_mpi():
    passes_on(2, "-m", "ranks", *FILES, **THROUGH_MPI)


@pytest.mark.slow
def test_every_reshard_on_three_ranks_through_mpi():
    passes_on(3, "tests/dist/test_reshard.py", **THROUGH_MPI)


@pytest.mark.slow
def test_the_full_check_raises_no_false_alarm_under_any_style():
    files = ["tests/parallel/test_styles.py", "tests/parallel/test_pipeline.py", "tests/optim/test_dgc.py"]
    passes_on(4, *files, SHARDWISE_CHECK="full")


@pytest.mark.slow
def test_float64_losses_on_five_ranks():
    assert passes_on(5, "tests/e2e/test_training.py", "-k", "float64_losses").count("1 passed") == 5


@pytest.mark.slow
def test_three_axes_of_two_ranks_each():
    assert passes_on(8, "tests/parallel/test_styles.py", "-k", "three_axes").count("5 passed") == 8
