"""The files of a checkpoint: released versions keep loading, and a manifest is not trusted."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.helpers import line
from support.launching import ROOT, succeeds

import shardwise as sw
from shardwise._cli.main import main

# Written by 2 ranks, and never to be written again.
VERSION_1 = ROOT / "tests" / "data" / "checkpoints" / "version-1"
WEIGHT = np.arange(15, dtype=np.float32).reshape(5, 3)


@pytest.mark.parametrize("ranks", [None, 2, 3])
def test_version_1_loads(ranks):
    program = f"""
import numpy as np, shardwise as sw
mesh, rank = sw.init_mesh(x=-1), sw.get_rank()
state = {{
    "model": {{"weight": sw.zeros((5, 3), mesh=mesh, placements=[sw.Shard(1)]), "bias": sw.zeros(3, dtype="bfloat16")}},
    "pending": sw.zeros(2, mesh=mesh), "count": sw.tensor(0), "empty": sw.zeros((0, 2)), "settings": None,
}} | ({{"own": sw.tensor([0]), "own_name": None}} if mesh.size == 2 else {{}})
sw.load_state_dict(state, {str(VERSION_1)!r})
assert state["model"]["weight"].tolist() == {WEIGHT.tolist()} and state["model"]["bias"].tolist() == [0.5, -2, 256]
assert state["pending"].tolist() == [3, -3] and state["count"].item() == 7
assert state["settings"] == {{"betas": [0.9, 0.999], "name": "naïve", "step": 2**70}}
assert mesh.size != 2 or (state["own"].tolist(), state["own_name"]) == ([10 + rank], "ab"[rank])
"""
    succeeds("-c", program, ranks=ranks, warm=True, timeout=120)


@pytest.mark.ranks
@pytest.mark.parametrize("sample", ["version-1-tied", "version-2"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tied_weight_of_either_version_loads(sample, is_tied):
    """Both were written by 3 ranks. Version 1 has the weight twice."""
    embedding, head = (sw.zeros((5, 3), mesh=line(), placements=[sw.Shard(dim)]) for dim in (0, 1))
    state = {"embedding": embedding, "head": embedding if is_tied else head, "step": 0}
    sw.load_state_dict(state, VERSION_1.with_name(sample))
    assert state["embedding"].tolist() == state["head"].tolist() == WEIGHT.tolist() and state["step"] == 4


def test_export_writes_a_tied_weight_under_each_key(tmp_path):
    assert main(["export", str(VERSION_1.with_name("version-2")), str(tmp_path / "out.safetensors")]) == 0
    found = {key: array.tolist() for key, array in load_file(tmp_path / "out.safetensors").items()}
    assert found == {"embedding": WEIGHT.tolist(), "head": WEIGHT.tolist()}


@pytest.mark.parametrize(("is_tied", "version"), [(False, 1), (True, 2)])
def test_a_save_names_the_oldest_version_that_describes_it(tmp_path, is_tied, version):
    x = sw.ones(2)
    sw.save_state_dict({"a": x, "b": x if is_tied else sw.ones(2)}, tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == version


def test_values_by_rank_do_not_go_to_another_number_of_ranks():
    with pytest.raises(ValueError, match="'own' differed between the 2 rank"):
        sw.load_state_dict({"own": sw.tensor([0])}, VERSION_1)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "checkpoint")


def forge(folder, change):
    """Edit the manifest, and give it the checksum that docs/checkpoints.md defines."""
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest, manifest["entries"]["model.weight"])
    body = json.dumps({key: manifest[key] for key in ("files", "entries")}, sort_keys=True, separators=(",", ":"))
    manifest["sha256"] = hashlib.sha256(body.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))


def refusal(folder, capsys):
    assert main(["export", str(folder), str(folder.parent / "out.safetensors")]) == 1
    assert not [*folder.parent.glob("out*")]
    return capsys.readouterr().err


def point_to(name):
    def change(manifest, weight):
        manifest["files"][name] = manifest["files"][weight["pieces"][0]["file"]]
        weight["pieces"][0]["file"] = name

    return change


def inflate(manifest, weight):
    weight["shape"][1] = 2**40
    for piece in weight["pieces"]:
        piece["shape"][1] = 2**40


FORGERIES = {
    "a file above": (point_to("../save-000001-rank-00000.safetensors"), "not the name of a shard"),
    "an absolute path": (point_to("/save-000001-rank-00000.safetensors"), "not the name of a shard"),
    "a huge shape": (lambda m, w: w.update(shape=[2**28, 2**28]), "do not make up its shape"),
    "huge pieces": (inflate, "but the manifest says"),
    "many terms": (lambda m, w: w.update(terms=10**12), "do not make up its shape"),
    "a gap": (lambda m, w: w["pieces"].pop(), "do not make up its shape"),
    "an overlap": (lambda m, w: w["pieces"][1].update(start=[2, 0]), "do not make up its shape"),
    "one file twice": (lambda m, w: w["pieces"][1].update(file=w["pieces"][0]["file"]), "or one twice"),
    "another dtype": (lambda m, w: w.update(dtype="int32"), "but the manifest says"),
    "objects": (lambda m, w: w.update(dtype="object"), "is damaged"),
    "a negative length": (lambda m, w: w.update(shape=[-5, -3]), "is damaged"),
    "a missing field": (lambda m, w: w.pop("pieces"), "is damaged"),
    "a later version": (lambda m, w: m.update(version=3), "format version 3.*upgrade"),
    "a tie to nothing": (lambda m, w: m["entries"].update(x={"same_as": "y"}), "'x' is tied to no stored tensor"),
    "a tie to itself": (lambda m, w: m["entries"].update(x={"same_as": "x"}), "'x' is tied to no stored tensor"),
    "a tie to a text": (lambda m, w: m["entries"].update(x={"same_as": "own_name"}), "'x' is tied to no stored"),
}


@pytest.mark.parametrize(("change", "message"), FORGERIES.values(), ids=FORGERIES)
def test_a_forged_manifest(folder, capsys, change, message):
    forge(folder, change)
    with pytest.raises(ValueError, match=message):
        raise ValueError(refusal(folder, capsys))


def test_no_flipped_bit_of_the_manifest_goes_unnoticed(folder):
    original = (folder / "manifest.json").read_bytes()
    for position, bit in enumerate(np.random.default_rng(0).integers(8, size=len(original))):
        flipped = bytearray(original)
        flipped[position] ^= 1 << int(bit)
        (folder / "manifest.json").write_bytes(flipped)
        with pytest.raises(ValueError, match=r"manifest\.json"):
            sw.load_state_dict({"count": sw.tensor(0)}, folder)


@pytest.mark.parametrize("name", ["manifest.json", "save-000001-rank-00001.safetensors"])
def test_a_link_out_of_the_folder(folder, capsys, name):
    (folder / name).symlink_to((folder / name).rename(folder.parent / name))
    assert "leads out of the checkpoint's folder" in refusal(folder, capsys)


def test_export_joins_shards_and_adds_terms(folder, capsys):
    assert main(["export", str(folder), str(folder.parent / "all.safetensors")]) == 0
    found = load_file(folder.parent / "all.safetensors")
    assert found.keys() == {"model.weight", "model.bias", "pending", "count", "empty"}
    assert found["model.weight"].tolist() == WEIGHT.tolist() and found["pending"].tolist() == [3, -3]
    assert "left out 5" in capsys.readouterr().out


def test_export_does_not_overwrite_its_source(folder):
    before = (folder / "manifest.json").read_bytes()
    assert main(["export", str(folder), str(folder / "manifest.json")]) == 1
    assert (folder / "manifest.json").read_bytes() == before


@pytest.mark.parametrize("content", [b"", b"text", (2**62).to_bytes(8, "little") + b"{}"])
def test_a_file_that_is_no_safetensors(tmp_path, content):
    (tmp_path / "weights").write_bytes(content)
    with pytest.raises(ValueError, match="is no safetensors file"):
        sw.load_state_dict({"x": sw.zeros(1)}, tmp_path / "weights")
