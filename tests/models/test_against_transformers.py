"""Every family against transformers and PEFT: `oracle.py` writes what they compute, and `compare.py` checks it."""

import functools
import json

import numpy as np
import pytest
from support.launching import ROOT, succeeds
from support.tiny_configs import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]

# For each number of ranks, the checks under each of compare.py's meshes.
JOBS = {
    1: {"alone": "training greedy other_files their_adapter saving"},
    2: {"dp": "training greedy", "tp": "training greedy saving"},
    3: {"ep": "training greedy their_adapter", "widths": "training greedy other_files"},
}
CASES = [
    (ranks, layout, check) for ranks, job in JOBS.items() for layout, names in job.items() for check in names.split()
]


def run(module, *arguments, **options):
    return succeeds("-m", f"models.{module}", *arguments, cwd=ROOT / "tests", **options).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run("oracle", "make", made := tmp_path_factory.mktemp("oracle"))
    return made


@functools.cache
def failures(folder, ranks):
    plans = [f"{layout}:{names.replace(' ', ',')}" for layout, names in JOBS[ranks].items()]
    return json.loads(run("compare", folder, *plans, ranks=ranks, warm=True))


@pytest.fixture(scope="module")
def saved(folder):
    for ranks in JOBS:
        failures(folder, ranks)
    run("oracle", "open", folder)
    return folder


@pytest.mark.parametrize(("ranks", "layout", "check"), CASES)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_computes_what_they_do(folder, family, ranks, layout, check):
    failure = failures(folder, ranks)[f"{family} {layout} {check}"]
    assert failure is None, failure


@pytest.mark.parametrize("kind", ["adapter", "their_adapter", "merged", "new"])
@pytest.mark.parametrize("family", FAMILIES)
def test_they_open_what_it_saves_and_get_the_same_logits(saved, family, kind):
    folders = list(saved.glob(f"{family}/saved/{kind}-*"))
    assert len(folders) == sum(
        check == ("their_adapter" if kind == "their_adapter" else "saving") for *_, check in CASES
    )
    for folder in folders:
        ours, theirs = (np.load(folder / f"{whose}_logits.npy") for whose in ("our", "their"))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max(), err_msg=folder.name)
