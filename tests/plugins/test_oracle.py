"""Paddle's ops against the cases in tests/data/oracle.

A case's "how" is the origin of its expected values: "paddle" (Paddle 3.3.1, run on CPU), "paddle-derived" (adjusted as
its note says), "docs" (Paddle's worked examples) or "numpy" (a reading of Paddle's GPU kernel, which was not run).
A tensor is {"dtype", "shape", "data"}, flat; with "rows" and "height" it is a SelectedRows.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from support.helpers import RANK, WORLD, line

import shardwise as sw

pytestmark = pytest.mark.ranks

CASES = {
    path.stem: json.loads(path.read_text())["cases"] for path in sorted(Path(__file__).parents[1].glob("data/oracle/*"))
}
PER_RANK = ("global_scatter", "global_gather", "shard_tensor")  # their lists have an entry for each rank


def cases(names):
    found = [(name, number, case) for name in names for number, case in enumerate(CASES[name])]
    return [pytest.param(name, case, id=f"{name}-{number}-{case['how']}") for name, number, case in found]


def array(spec):
    return np.array([float(v) if isinstance(v, str) else v for v in spec["data"]], spec["dtype"]).reshape(spec["shape"])


def build(spec, mesh=None):
    if spec is None or isinstance(spec, list):
        return spec and [build(item, mesh) for item in spec]
    value = array(spec)
    if "rows" in spec:
        return sw.SelectedRows(spec["rows"], value, spec["height"])
    return sw.shard_tensor(value, mesh, [sw.Shard(0)] if value.size > 1 else None) if mesh else sw.tensor(value)


def compare(found, spec):
    if isinstance(spec, list):
        for item, item_spec in zip(found, spec, strict=True):
            compare(item, item_spec)
        return
    expected = array(spec)
    if "rows" in spec:
        assert sorted(found.rows.tolist()) == sorted(spec["rows"])
        value, expected = expected, np.zeros((spec["height"], *expected.shape[1:]), expected.dtype)
        np.add.at(expected, spec["rows"], value)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 1e-3 if expected.dtype == np.float16 else 1e-5
    np.testing.assert_allclose(found.numpy().astype(float), expected.astype(float), tolerance, tolerance / 10)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("name", "case"), cases(name for name in CASES if name not in PER_RANK))
def test_global_op(name, case, sharded):
    op = getattr(sw.ops, name, None) or getattr(sw.ops, f"{name}_")
    inputs = {key: build(spec, line() if sharded else None) for key, spec in case["inputs"].items()}
    result, outputs = op(**inputs, **case["attrs"]), dict(case["outputs"])
    if name == "assign_pos":  # Paddle leaves the order within an expert open
        segments = np.split(array(outputs["out"]), array(case["inputs"]["cum_count"]))
        outputs["out"] = outputs["out"] | {"data": np.concatenate([*map(np.sort, segments)]).tolist()}
    for key, spec in outputs.items():
        compare(getattr(result, key) if isinstance(result, tuple) else result, spec)
    for key, spec in case["inputs"].items():
        after = (
            outputs.get("out") if name == "check_finite_and_unscale" and key == "x" else outputs.get(f"{key}_out", spec)
        )
        if after is not None:
            compare(inputs[key], after)


@pytest.mark.parametrize(("name", "case"), cases(PER_RANK))
def test_per_rank(name, case):
    (expected,) = case["outputs"].values()
    if len(expected) > WORLD:
        pytest.skip(f"it needs {len(expected)} ranks")
    if name == "shard_tensor":
        spelled = {
            "Shard(0)": sw.Shard(0),
            "Shard(1)": sw.Shard(1),
            "Replicate()": sw.Replicate(),
            "Partial()": sw.Partial(),
        }
        mesh = sw.ProcessMesh(case["attrs"]["mesh"])
        x = sw.shard_tensor(array(case["inputs"]["data"]), mesh, [spelled[p] for p in case["attrs"]["placements"]])
        if mesh.contains(RANK):
            compare(x.to_local(), expected[RANK])
    elif len(expected) > RANK:
        inputs = {key: build(spec[RANK]) for key, spec in case["inputs"].items()}
        compare(getattr(sw.ops, name)(**inputs, group=sw.ProcessMesh(range(len(expected)))), expected[RANK])
