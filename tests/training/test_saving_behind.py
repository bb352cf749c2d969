"""Saves with wait=False, within one job. tests/e2e/test_saving_at_exit.py has those that the program's end meets."""

import errno
import os
import threading
import time

import numpy as np
import pytest
from support.helpers import RANK, WORLD, line, on_rank_0

import shardwise as sw
from shardwise import Shard, nn, optim
from shardwise._training.checkpoint import background, claim, manifest, save
from shardwise.dist.comm import collectives

pytestmark = pytest.mark.ranks

VALUES = np.arange(35.0).reshape(7, 5)
parallel = pytest.mark.skipif(WORLD == 1, reason="needs ranks that differ")


def state_of(number):
    """On 3 ranks the shards of "x" are uneven, and the last of "few" is empty."""
    x, few = (sw.shard_tensor(number * values, line(), [Shard(0)]) for values in (VALUES, VALUES[:2]))
    return {"x": x, "few": few, "number": number}


def number_in(folder):
    sw.load_state_dict(state := state_of(0), folder)
    assert state["x"].tolist() == (state["number"] * VALUES).tolist()
    assert state["few"].tolist() == (state["number"] * VALUES[:2]).tolist()
    return state["number"]


def committed(folder):
    """Without a load, which would wait for the save."""
    return manifest.read(folder).entries["number"].value


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def is_tidy(folder):
    return {*os.listdir(folder)} == {manifest.NAME, *manifest.read(folder).files}


@pytest.fixture
def before_writing(monkeypatch):
    """Runs `action` before this rank next writes its file."""

    def arrange(action, write=save.write_durably):
        def patched(*arguments):
            monkeypatch.setattr(save, "write_durably", write)
            action()
            return write(*arguments)

        monkeypatch.setattr(save, "write_durably", patched)

    return arrange


def fill_the_disk(*arguments):
    raise OSError(errno.ENOSPC, "the disk is full")


@pytest.fixture(params=[0, -1], ids=["first", "last"])
def failing(request, shared_folder, before_writing):
    """Save 2, which fails on one rank, over save 1."""
    sw.save_state_dict(state_of(1), shared_folder)
    if request.param % WORLD == RANK:
        before_writing(fill_the_disk)
    return sw.save_state_dict(state_of(2), shared_folder, wait=False)


def test_training_goes_on_and_what_is_saved_is_the_state_at_the_call(shared_folder, before_writing):
    def make():
        model = sw.shard_layer(nn.Linear(5, 2), line(), {"weight": [Shard(1)]})
        others = {"array": np.ones(3), "shared": sw.ones(3), "history": [1]}
        return {"model": model, "optimizer": optim.AdamW(model.parameters()), **others}

    def step(state):
        state["model"](sw.shard_tensor(VALUES.astype("f4"), line(), [Shard(0)])).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["array"] += 1
        np.from_dlpack(state["shared"])[...] += 1
        state["history"].append(0)
        return state["model"].weight.tolist(), state["array"].tolist(), state["shared"].tolist(), [*state["history"]]

    step(first := make())
    before_writing((gate := threading.Event()).wait)
    try:
        handle = sw.save_state_dict(first, shared_folder, wait=False)
        expected = [step(first), step(first)]
    finally:
        gate.set()
    handle.wait()
    sw.load_state_dict(second := make(), shared_folder)
    assert [step(second), step(second)] == expected


def test_it_takes_effect_once_all_have_written_and_with_no_collective(shared_folder, before_writing, monkeypatch):
    threads, run, gate = set(), collectives._run, threading.Event()
    monkeypatch.setattr(collectives, "_run", lambda *given: threads.add(threading.current_thread()) or run(*given))
    sw.save_state_dict(state_of(1), shared_folder)
    if RANK == WORLD - 1:
        before_writing(gate.wait)
    try:
        handle = sw.save_state_dict(state_of(2), shared_folder, wait=False)
        until(lambda: len([*shared_folder.glob("save-000002-*.safetensors")]) == WORLD - 1)
        assert committed(shared_folder) == 1
        sw.barrier()
    finally:
        gate.set()
    until(lambda: committed(shared_folder) == 2 and is_tidy(shared_folder))
    handle.wait()
    assert number_in(shared_folder) == 2 and threads == {threading.current_thread()}


def test_ranks_with_nothing_to_write_do_not_hold_it_up(shared_folder):
    handle = sw.save_state_dict({"number": 5}, shared_folder, wait=False)
    until(lambda: os.listdir(shared_folder) == [manifest.NAME])
    handle.wait()
    assert committed(shared_folder) == 5


def test_it_writes_the_same_bytes_as_a_plain_save(shared_folder):
    sw.save_state_dict(state_of(1), shared_folder / "plain")
    sw.save_state_dict(state_of(1), shared_folder / "behind", wait=False).wait()
    plain, behind = ({path.name: path.read_bytes() for path in own.iterdir()} for own in shared_folder.iterdir())
    assert plain == behind


def test_the_memory_of_a_copy_serves_states_of_any_size_and_dtype(shared_folder):
    for size, dtype in [(3, "float64"), (5000, "bfloat16"), (0, "bool"), (70, "int32")]:
        values = np.arange(size).astype(dtype)
        sw.save_state_dict({"flag": sw.tensor(True), "x": values}, shared_folder, wait=False)
        sw.load_state_dict(state := {"flag": sw.tensor(False), "x": np.zeros_like(values)}, shared_folder)
        assert state["flag"].item() and state["x"].tobytes() == values.tobytes()


def test_saves_and_loads_keep_their_order(shared_folder, before_writing):
    for number in (1, 2, 3):
        before_writing(lambda: time.sleep(0.02))
        handle = sw.save_state_dict(state_of(number), shared_folder, wait=False)
    assert number_in(shared_folder) == 3 and is_tidy(shared_folder)
    with sw.trace() as trace:
        handle.wait()
    assert not trace.collectives


def test_wait_raises_a_failed_write_on_every_rank(shared_folder, failing):
    for _ in range(2):
        with pytest.raises(OSError, match=r"wait=False\): .*the disk is full") as raised:
            failing.wait()
    assert raised.value.errno == errno.ENOSPC and number_in(shared_folder) == 1 and is_tidy(shared_folder)


@pytest.mark.parametrize("wait", [True, False])
def test_the_next_save_is_made_and_raises_it(shared_folder, failing, wait):
    with pytest.raises(OSError, match="the disk is full") as raised:
        sw.save_state_dict(state_of(3), shared_folder, wait=wait)
    assert "has been made" in raised.value.__notes__[0] and committed(shared_folder) == number_in(shared_folder) == 3


def test_the_next_load_raises_it_and_loads_nothing(shared_folder, failing):
    with pytest.raises(OSError, match="the disk is full"):
        sw.load_state_dict(state := state_of(7), shared_folder)
    assert state["number"] == 7 and number_in(shared_folder) == 1


def test_a_failure_to_commit_is_raised_on_every_rank(shared_folder, monkeypatch):
    sw.save_state_dict(state_of(1), shared_folder)
    tried = threading.Event()
    monkeypatch.setattr(claim, "write_to", lambda *arguments: tried.set() or fill_the_disk())
    handle = sw.save_state_dict(state_of(2), shared_folder, wait=False)
    assert on_rank_0(lambda: tried.wait(60))
    with pytest.raises(OSError, match="the disk is full"):
        handle.wait()
    assert number_in(shared_folder) == 1 and is_tidy(shared_folder)


@parallel
def test_without_receipts_it_takes_effect_at_the_wait(shared_folder, monkeypatch):
    monkeypatch.setattr(background.Path, "touch", fill_the_disk)
    sw.save_state_dict(state_of(1), shared_folder, wait=False).wait()
    assert committed(shared_folder) == number_in(shared_folder) == 1


@parallel
def test_the_receipts_of_a_cancelled_save_of_the_same_number_do_not_count(shared_folder):
    if RANK:
        background.Receipts(shared_folder, 1, "a" * 16).leave({})
    sw.barrier()
    assert background.Receipts(shared_folder, 1, "a" * 16).of_the_others() == {}
    assert background.Receipts(shared_folder, 1, "b" * 16).of_the_others() is None
    sw.barrier()
    sw.save_state_dict(state_of(1), shared_folder)
    assert is_tidy(shared_folder)


def test_a_change_of_directory_does_not_move_it(shared_folder, before_writing, monkeypatch):
    monkeypatch.chdir(shared_folder)
    before_writing((gate := threading.Event()).wait)
    handle = sw.save_state_dict(state_of(1), "saved", wait=False)
    monkeypatch.chdir("saved")
    gate.set()
    handle.wait()
    assert number_in(shared_folder / "saved") == 1


def test_a_state_that_cannot_be_saved_is_refused_at_the_call(shared_folder):
    with pytest.raises(TypeError, match="'a' holds a set"):
        sw.save_state_dict({"a": {1}}, shared_folder, wait=False)


@parallel
def test_ranks_that_differ_on_waiting(shared_folder):
    with pytest.raises(ValueError, match="wait is True on rank 0, but False on rank 1"):
        sw.save_state_dict(state_of(1), shared_folder, wait=RANK == 0)
