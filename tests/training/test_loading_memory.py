"""A load holds the state once, reads it in small parts, and says so if it fails after it has verified."""

import errno
import os
import tracemalloc

import numpy as np
import pytest
from support.helpers import RANK, WORLD, line, on_rank_0, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, optim
from shardwise._training.checkpoint import load, reader, tensor_file
from shardwise.core.parallel.rank_rows import RankRows
from shardwise.core.tensor._tensor import piece_of

pytestmark = pytest.mark.ranks

VALUES = np.arange(7.0 * 5 * 2).reshape(7, 5, 2)


@pytest.fixture
def small_parts(monkeypatch):
    """So that small tensors take the ways of large ones."""

    def arrange(elements):
        monkeypatch.setattr(reader, "_TILE_ELEMENTS", elements)
        monkeypatch.setattr(tensor_file, "_SCRATCH_BYTES", 8 * elements)
        monkeypatch.setattr(tensor_file, "_LONG_ROW_BYTES", 8 * elements)

    return arrange


def objects(placement, dtype):
    model = sw.shard_layer(nn.Linear(601, 500, bias=False, dtype=dtype), line(), {"weight": [placement]})
    return {"model": model, "optimizer": optim.AdamW(model.parameters())}


def one_tensor(placement, dtype):
    return {"x": sw.shard_tensor(np.ones((601, 1500), dtype), line(), [placement])}


def an_array(placement, dtype):
    return {"x": np.ones((601, 1500), dtype), "random": sw.Generator(1)}


@pytest.mark.parametrize("make", [objects, one_tensor, an_array])
@pytest.mark.parametrize(("placement", "dtype"), [(Shard(0), "float64"), (Shard(1), "float32")])
def test_a_load_adds_under_a_quarter_of_the_state(shared_folder, small_parts, make, placement, dtype):
    small_parts(2**12)
    sw.save_state_dict(make(Shard(0), "float64"), shared_folder)
    own_bytes = 601 * 1500 * np.dtype(dtype).itemsize / (1 if make is an_array else WORLD)
    tracemalloc.start()
    try:
        state = make(placement, dtype)
        sw.load_state_dict(state, shared_folder)  # after which every tensor has values
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        sw.load_state_dict(state, shared_folder)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    hashing = 2**18  # hashlib's buffer
    assert held > 0.95 * own_bytes and peak - held < own_bytes / 4 + hashing


@pytest.mark.parametrize("elements", [1, 4, 25])
def test_values_that_are_read_in_parts(shared_folder, small_parts, elements):
    small_parts(elements)
    placements = [Shard(0), Shard(1), Shard(2), Replicate(), Partial()]
    sw.save_state_dict({index: place(VALUES, line(), [own]) for index, own in enumerate(placements)}, shared_folder)
    for placement in placements:
        state = {index: sw.zeros(VALUES.shape, mesh=line(), placements=[placement]) for index in range(5)}
        sw.load_state_dict(state, shared_folder)
        assert [tensor.tolist() for tensor in state.values()] == 5 * [VALUES.tolist()]
    state = {index: np.zeros(VALUES.shape, order="F") for index in range(5)}
    sw.load_state_dict(state, shared_folder)
    assert [array.tolist() for array in state.values()] == 5 * [VALUES.tolist()]


def test_the_mean_of_rows_that_are_read_in_parts(shared_folder, small_parts):
    small_parts(3)
    sw.save_state_dict({"rows": VALUES}, shared_folder)
    sw.load_state_dict({"rows": (rows := RankRows.zeros(line(), (5, 2), np.dtype("f8"), "cpu"))}, shared_folder)
    np.testing.assert_allclose(piece_of(rows).array[0], VALUES.mean(0))


def test_a_fault_in_the_last_part_is_found_before_anything_changes(shared_folder, small_parts):
    small_parts(4)
    spoiled = VALUES.copy()
    spoiled[-1, -1, -1] = 1e6
    sw.save_state_dict({"a": VALUES, "b": spoiled}, shared_folder)
    first, second = (sw.zeros(VALUES.shape, dtype=dtype, mesh=line(), placements=[Shard(0)]) for dtype in ("f4", "f2"))
    for other, message in [(first, "saved unlike"), (second, "too large")]:
        with pytest.raises(ValueError, match=message):
            sw.load_state_dict({"a": first, "b": other}, shared_folder)
        assert not first.numpy().any()


class Doubling:
    def __init__(self, values):
        self.x = sw.shard_tensor(values, line(), [Shard(0)])

    def state_dict(self):
        return {"x": self.x}

    def load_state_dict(self, state):
        self.seen, self.kept = state["x"].tolist(), nn.Parameter(state["x"])
        self.x.assign(2 * state["x"])


def test_an_object_sees_the_saved_values_and_may_change_them(shared_folder):
    sw.save_state_dict(Doubling(VALUES), shared_folder)
    sw.load_state_dict(loaded := Doubling(0 * VALUES), shared_folder)
    assert loaded.seen == loaded.kept.tolist() == VALUES.tolist() and loaded.x.tolist() == (2 * VALUES).tolist()


def test_a_disk_that_fails_after_the_verification(shared_folder, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    sw.save_state_dict({"x": sw.tensor(VALUES)}, shared_folder)
    state = {"x": sw.tensor(0 * VALUES)}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"Input/output error.*partly loaded"):
        if RANK == WORLD - 1:
            patch.setattr(os, "preadv", fail)
        sw.load_state_dict(state, shared_folder)
    sw.load_state_dict(state, shared_folder)
    assert state["x"].tolist() == VALUES.tolist()


@pytest.mark.parametrize(("open_files", "expected"), [(9, 1), (0, 2)])
def test_a_save_that_overtakes_the_last_read(shared_folder, monkeypatch, open_files, expected):
    """Files that are open outlast it. Without them the load starts again."""

    def save(number):
        sw.save_state_dict({"x": sw.shard_tensor(number * VALUES, line(), [Shard(0)]), "n": number}, shared_folder)

    def overtaken(self, fill=load._Load.fill):
        monkeypatch.setattr(load._Load, "fill", fill)
        save(2)
        fill(self)

    save(1)
    monkeypatch.setattr(reader, "_MOST_OPEN_FILES", open_files)
    monkeypatch.setattr(load._Load, "fill", overtaken)
    sw.load_state_dict(state := {"x": sw.tensor(0 * VALUES), "n": 0}, shared_folder)
    assert state["n"] == expected and state["x"].tolist() == (expected * VALUES).tolist()


def test_nothing_depends_on_the_files_after_a_load(shared_folder):
    sw.save_state_dict(saved := objects(Shard(0), "float32"), shared_folder)
    sw.load_state_dict(loaded := objects(Shard(1), "float32"), shared_folder)
    on_rank_0(lambda: [path.write_bytes(b"") for path in shared_folder.iterdir()])
    np.testing.assert_array_equal(loaded["model"].weight.numpy(), saved["model"].weight.numpy())


@pytest.mark.parametrize("copy", [nn.Parameter, lambda x: sw.shard_tensor(x, line(), [Shard(1)])])
def test_a_copy_that_an_object_makes_of_its_state_outlives_the_files(shared_folder, copy):
    class Copier:
        def state_dict(self):
            return {"x": sw.zeros(VALUES.shape, dtype="float64", mesh=line(), placements=[Shard(0)])}

        def load_state_dict(self, state):
            self.x = copy(state["x"])

    sw.save_state_dict({"x": place(VALUES, line(), [Shard(0)])}, shared_folder)
    sw.load_state_dict(copier := Copier(), shared_folder)
    on_rank_0(lambda: [path.write_bytes(b"") for path in shared_folder.iterdir()])
    assert copier.x.tolist() == VALUES.tolist()
