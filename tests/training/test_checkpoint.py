"""Saving and loading within one job. tests/e2e/test_resuming.py goes from one job to another."""

import itertools
import json
import os
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.helpers import RANK, WORLD, all_placements, grid, line, on_rank_0, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, optim
from shardwise._cli.main import main
from shardwise._training.checkpoint.claim import Claim
from shardwise.core.tensor.dtypes import ALL_DTYPES, HALVES

pytestmark = pytest.mark.ranks

VALUES = np.arange(35.0).reshape(7, 5) - 11
parallel = pytest.mark.skipif(WORLD == 1, reason="needs ranks that differ")


@pytest.fixture
def folder(shared_folder):
    return shared_folder / "new" / "checkpoint"


def split(array=VALUES):
    return sw.shard_tensor(array, line(), [Shard(0)])


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def test_any_layout_loads_as_any_other(folder):
    meshes = [line(), grid()]
    layouts = [(mesh, placements) for mesh in meshes for placements in all_placements(mesh, 2)]
    sources = [place(VALUES, *layout) for layout in layouts] + [sw.tensor(VALUES), split(np.tile(VALUES, (2, 1)))[7:]]
    sources.append(sw.shard_tensor(VALUES, line()[-1:], [Shard(1)]))
    sw.save_state_dict(dict(enumerate(sources)), folder)
    for mesh, placements in [*layouts, (None, None)]:
        state = {index: sw.zeros((7, 5), dtype="f8", mesh=mesh, placements=placements) for index in range(len(sources))}
        sw.load_state_dict(state, folder)
        for tensor in state.values():
            assert tensor.placements == placements
            np.testing.assert_array_equal(tensor.numpy(), VALUES)


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 5), (2, 3, 2)])
def test_every_dtype_comes_back_bit_for_bit(folder, shape):
    rng = np.random.default_rng(0)
    arrays = {
        dtype.name: rng.integers(2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize), dtype=np.uint8)
        .view(dtype)
        .reshape(shape)
        for dtype in (*ALL_DTYPES, *HALVES)
    }
    first, last = ([Shard(dim) if shape else Replicate()] for dim in (0, len(shape) - 1))
    sw.save_state_dict({name: sw.shard_tensor(arrays[name], line(), first) for name in sorted(arrays)}, folder)
    state = {name: sw.zeros(shape, dtype=name, mesh=line(), placements=last) for name in sorted(arrays)}
    sw.load_state_dict(state, folder)
    assert {name: x.numpy().tobytes() for name, x in state.items()} == {n: a.tobytes() for n, a in arrays.items()}


def test_json_values_arrays_and_lists(folder):
    values = {"n": 2**80, "x": [0.1, float("inf"), None], "naïve\n/..": "text", "pair": (1, True), "empty": {}}
    sw.save_state_dict({"values": values, "list": [split(), 3], "array": VALUES, "deep": {"a": {"b.c": 1}}}, folder)
    state = {"values": dict.fromkeys(values) | {"pair": ()}, "list": [0 * split(), 0], "array": 0 * VALUES, "deep": {}}
    sw.load_state_dict(state, folder)
    assert state["values"] == values and state["deep"] == {"a": {"b.c": 1}} and state["list"][1] == 3
    assert state["list"][0].tolist() == state["array"].tolist() == VALUES.tolist()


def test_replicas_are_stored_once_and_nothing_is_gathered(folder):
    array = np.ones((300, 100))
    state = {"a": sw.shard_tensor(array, grid(), [Shard(0), Replicate()]), "b": sw.tensor(array), "c": split(array)}
    with sw.trace() as trace:
        sw.save_state_dict(state, folder)
        sw.load_state_dict(state, folder)
    assert sum(piece.nbytes for path in shards(folder) for piece in load_file(path).values()) == 3 * array.nbytes
    assert sum(collective.nbytes for collective in trace.collectives) < 2000


def test_a_tied_weight_is_stored_once_and_loads_under_any_key(folder):
    tied, own = split(VALUES[:2]), sw.tensor([RANK, 7.0])
    sw.save_state_dict({"a": tied, "b": {"c": tied}, "own": own, "own_too": own}, folder)
    stored = sum(piece.nbytes for path in shards(folder) for piece in load_file(path).values())
    assert stored == VALUES[:2].nbytes + WORLD * own.numpy().nbytes
    state = {"b": {"c": sw.zeros((2, 5), mesh=line(), placements=[Shard(1)])}, "own_too": sw.zeros(2)}
    with pytest.warns(UserWarning, match="2 saved key"):
        sw.load_state_dict(state, folder)
    assert state["b"]["c"].tolist() == VALUES[:2].tolist() and state["own_too"].tolist() == [RANK, 7]


def test_keys_that_only_some_ranks_tie_keep_their_values(folder):
    first = sw.tensor([1])
    sw.save_state_dict({"a": first, "b": sw.tensor([2]) if RANK else first}, folder)
    sw.load_state_dict(state := {"a": sw.tensor([0]), "b": sw.tensor([0])}, folder)
    assert (state["a"].item(), state["b"].item()) == (1, 2 if RANK else 1)


def test_each_rank_gets_its_own_values_back(folder):
    def state(scale):
        own = np.full(RANK + 1, scale * (RANK + 1.0))
        pending = sw.dtensor_from_local(sw.tensor(own[:1]), line(), [Partial()])
        return {"own": sw.tensor(own), "local": (scale * split()).to_local(), "pending": pending, "n": scale * RANK}

    saved, loaded = state(1), state(0)
    sw.save_state_dict(saved, folder)
    sw.load_state_dict(loaded, folder)
    assert loaded.pop("n") == RANK
    assert all(x.to_local().tolist() == saved[key].to_local().tolist() for key, x in loaded.items())


def test_loading_leaves_other_tensors_and_earlier_graphs_alone(folder):
    sw.save_state_dict({"w": split()}, folder)
    weight = nn.Parameter(split(np.ones((7, 5))))
    view, loss = weight.detach(), weight.square().sum()
    sw.load_state_dict({"w": weight}, folder)
    assert view.sum().item() == 35 and weight.requires_grad
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


def test_a_pipeline_of_zero_stages_loads_into_one_mesh(folder):
    def layers():
        return [nn.Linear(5, 4), nn.Linear(4, 3)]

    stages = [sw.shard_layer(layer, mesh) for layer, mesh in zip(layers(), [line()[:1], line()[-1:]], strict=True)]
    sw.save_state_dict(nn.Sequential(*stages).state_dict(), folder)
    model = sw.shard_layer(nn.Sequential(*layers()), line())
    sw.shard_optimizer(optim.Adam(model.parameters()), sw.ShardingStage3("x"))
    sw.load_state_dict(model.state_dict(), folder)
    sw.manual_seed(0)
    x = sw.ones((2, 5))
    np.testing.assert_allclose(model(x).numpy(), nn.Sequential(*layers())(x).numpy(), rtol=1e-5)


def test_a_later_save_replaces_the_files_and_spares_the_user_s_own(folder):
    sw.save_state_dict({"x": split()}, folder)
    old = shards(folder)
    on_rank_0(lambda: (folder / "notes.txt").write_text("mine"))
    sw.save_state_dict({"x": 2 * split()}, folder)
    assert {path.name for path in folder.iterdir()} - {path.name for path in shards(folder)} == {
        "manifest.json",
        "notes.txt",
    }
    assert len(shards(folder)) == len(old) and not {*old} & {*shards(folder)}


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": (lambda path, older: flip(path, -3), "is damaged"),
    "a flipped bit in the header": (lambda path, older: flip(path, 6), "is damaged"),
    "cut short": (lambda path, older: path.write_bytes(path.read_bytes()[:-8]), "is damaged"),
    "from an older save": (lambda path, older: path.write_bytes(older), "stale"),
    "missing": (lambda path, older: path.unlink(), "is missing"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_named_on_every_rank_and_nothing_changes(folder, damage, message):
    sw.save_state_dict({"x": split(), "step": 1}, folder)
    older = shards(folder)[-1].read_bytes()
    sw.save_state_dict({"x": 2 * split(), "step": 2}, folder)
    path = shards(folder)[-1]
    on_rank_0(lambda: damage(path, older))
    state = {"x": 3 * split(), "step": 3}
    with pytest.raises((ValueError, FileNotFoundError), match=f"{path.name}.*{message}"):
        sw.load_state_dict(state, folder)
    assert state["x"].tolist() == (3 * VALUES).tolist() and state["step"] == 3


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"z": split()}, KeyError, "lacks 'z'"),
        (lambda: {"y": split(VALUES[1:])}, ValueError, r"'y' was saved with shape \(7, 5\), but has shape \(6, 5\)"),
        (lambda: {"y": split(VALUES.astype(int))}, TypeError, "'y' was saved as float64, but is int64"),
        (lambda: {"y": 3}, TypeError, "'y' was saved as a tensor"),
        (lambda: {"y": split().requires_grad_() * 2}, ValueError, "result of an op"),
        (lambda: {"z": 0} if RANK == WORLD - 1 else {}, KeyError, "lacks 'z'"),
    ],
)
def test_a_state_that_does_not_fit(folder, wrong, error, message):
    sw.save_state_dict({"x": split(), "y": split()}, folder)
    state = {"x": 0 * split()} | wrong()
    with pytest.raises(error, match=message):
        sw.load_state_dict(state, folder)
    assert not state["x"].numpy().any()


def test_keys_that_are_not_asked_for_get_a_warning(folder):
    sw.save_state_dict({"x": split(), "y": 1}, folder)
    with pytest.warns(UserWarning, match="'y'"):
        sw.load_state_dict({"x": split()}, folder)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {"mesh": line()}, r"'mesh' holds a ProcessMesh.*state_dict\(\)"),
        (lambda: {"a": {"b": 1}, "a.b": 2}, "two entries have the key 'a.b'"),
        (lambda: {"a": [{1: 2}]}, "'a' holds a dict"),
        (lambda: {"a": np.array([None])}, "'a'"),
        (lambda: {"a": {1} if RANK == WORLD - 1 else 1}, "'a' holds a set"),
        (lambda: [1], "must be a dict"),
        pytest.param(lambda: {f"key{RANK}": 1}, "'key0' is a JSON value on rank 0, but absent", marks=parallel),
    ],
)
def test_a_refused_save_leaves_the_old_checkpoint(folder, state, message):
    sw.save_state_dict({"x": split()}, folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises((TypeError, ValueError), match=message):
        sw.save_state_dict(state(), folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@parallel
def test_ranks_that_name_different_folders(folder):
    with pytest.raises(ValueError, match=r"the path is .* on rank 0"):
        sw.save_state_dict({"x": split()}, folder / str(RANK))


def test_another_program_s_manifest_is_not_overwritten(folder):
    on_rank_0(lambda: folder.mkdir(parents=True) or (folder / "manifest.json").write_text('{"name": "app"}'))
    with pytest.raises(ValueError, match="not overwritten"):
        sw.save_state_dict({"x": split()}, folder)
    assert json.loads((folder / "manifest.json").read_text()) == {"name": "app"}


def test_a_plain_file_loads_into_a_sharded_model_and_export_writes_one(folder):
    arrays = {"weight": VALUES.astype(np.float16), "bias": np.arange(5, dtype=np.float32)}
    plain, exported = (folder.parents[1] / name for name in ("plain.safetensors", "exported.safetensors"))
    on_rank_0(lambda: save_file(arrays, plain))
    layer = sw.shard_layer(nn.Linear(7, 5), line(), {"weight": [Shard(1)]})
    sw.load_state_dict(layer.state_dict(), plain)
    assert layer.weight.placements == [Shard(1)] and layer.weight.dtype == np.float32
    sw.save_state_dict({"model": layer.state_dict(), "other": split(), "step": 1}, folder)
    assert on_rank_0(lambda: main(["export", str(folder), str(exported), "--key", "model"])) == 0
    assert {key: x.tolist() for key, x in load_file(exported).items()} == {k: x.tolist() for k, x in arrays.items()}


def test_the_whole_state_of_a_16_bit_run_resumes_bitwise(folder):
    def make():
        model = sw.shard_layer(nn.Sequential(nn.Linear(5, 9), nn.Dropout(0.3), nn.Linear(9, 5)).to("float16"), line())
        optimizer = optim.AdamW(model.parameters())
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": optim.CosineSchedule(optimizer, 8, warmup_steps=2),
            "scaler": optim.GradScaler(init_scale=4, growth_interval=2),
            "random": sw.default_generator,
            "data": sw.shard_dataloader(VALUES.astype("f2") / 9, line(), batch_size=3, shuffle=True),
        }

    def train(run, steps):
        for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(run["data"])), steps):
            run["scaler"].scale(run["model"](batch).square().mean()).backward()
            assert run["scaler"].step(run["optimizer"])
            run["scaler"].update()
            run["schedule"].step()
            run["optimizer"].zero_grad()
        return [parameter.tolist() for parameter in run["model"].parameters()], run["scaler"].get_scale()

    first = make()
    train(first, 4)
    sw.save_state_dict({name: part.state_dict() for name, part in first.items()}, folder)
    expected = train(first, 4)
    sw.manual_seed(99)
    second = make()
    state = {name: part.state_dict() for name, part in second.items()}
    sw.load_state_dict(state, folder)
    for name, part in second.items():
        part.load_state_dict(state[name])
    assert train(second, 4) == expected


def test_integer_keys_and_nested_tuples_come_back(folder):
    sw.save_state_dict({"history": {1: 0.5, "2": 0.4}, "random": random.Random(1).getstate()}, folder)
    state = {"history": None, "random": random.Random(2).getstate()}
    sw.load_state_dict(state, folder)
    assert state == {"history": {1: 0.5, "2": 0.4}, "random": random.Random(1).getstate()}


def test_what_would_lose_values_is_refused(folder):
    sw.save_state_dict({"a": split(), "b": split(), "c": 1e6 * split()}, folder)
    tied = 0 * split()
    sw.load_state_dict({"a": tied, "b": tied, "c": split()}, folder)
    with pytest.raises(ValueError, match="'a' and 'c' are one tensor"):
        sw.load_state_dict({"a": tied, "c": tied}, folder)
    with pytest.raises(ValueError, match="'c' has values too large for float16"):
        sw.load_state_dict({"c": split().astype("float16")}, folder)


@parallel
def test_ranks_that_load_different_checkpoints(folder):
    for number in range(2):
        sw.save_state_dict({"x": number * split()}, folder / str(number))
    with pytest.raises(ValueError, match=r"on rank 0 and .* on rank 1 differ in content"):
        sw.load_state_dict({"x": split()}, folder / str(RANK % 2))


def test_every_rank_makes_the_folder(folder, monkeypatch):
    """Only that makes an NFS client forget that it was missing."""
    made, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, *rest: made.append(path) or mkdir(path, *rest))
    sw.save_state_dict({"x": split()}, folder)
    assert folder in made


def test_another_job_s_save_refuses_this_one_on_every_rank(folder):
    sw.save_state_dict({"x": split()}, folder)
    other = Claim(folder) if RANK == 0 else None
    with pytest.raises(OSError, match="another job is saving"):
        sw.save_state_dict({"x": -split()}, folder)
    on_rank_0(lambda: other.release())
    sw.load_state_dict(state := {"x": 0 * split()}, folder)
    assert state["x"].tolist() == VALUES.tolist()
