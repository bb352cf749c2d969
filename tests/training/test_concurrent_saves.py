"""Several jobs at one folder, and file systems that lack locks or cannot sync a folder.

A second job is played by a call from within the first's, at a chosen moment, so that each order of events is tried.
"""

import errno
import fcntl
import os
import stat

import pytest
from safetensors.numpy import load_file
from support.launching import started

import shardwise as sw
from shardwise._cli.main import main
from shardwise._training.checkpoint import claim, reader, save


def saved(number, folder):
    """Whether the save was made, and not refused."""
    try:
        sw.save_state_dict({"x": sw.full((3,), number), "number": number}, folder)
    except OSError as error:
        assert error.errno == errno.EBUSY and "another job is saving" in str(error)
        return False
    return True


def loaded(folder):
    state = {"x": sw.full((3,), 0), "number": None}
    sw.load_state_dict(state, folder)
    assert state["x"].tolist() == [state["number"]] * 3
    return state["number"]


@pytest.fixture
def interrupt(monkeypatch):
    """Runs `action` once, just before the next call of a function. Returns a list that then gets its result."""

    def arrange(holder, name, action):
        original, results = getattr(holder, name), []

        def patched(*arguments):
            setattr(holder, name, original)
            results.append(action())
            return original(*arguments)

        monkeypatch.setattr(holder, name, patched)
        return results

    return arrange


def fail_with(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


MOMENTS = {
    "clearing": (claim.Claim, "clear"),
    "writing": (save, "write_durably"),
    "committing": (claim.Claim, "commit"),
    "renaming": (os, "replace"),
}


@pytest.mark.parametrize("moment", MOMENTS.values(), ids=MOMENTS)
@pytest.mark.parametrize("has_locks", [True, False])
def test_one_of_two_saves_is_refused(tmp_path, monkeypatch, interrupt, moment, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", fail_with(errno.ENOSYS))
    assert saved(1, tmp_path)
    later = interrupt(*moment, lambda: saved(3, tmp_path))
    assert [saved(2, tmp_path), *later] == [has_locks, not has_locks]
    assert loaded(tmp_path) == (2 if has_locks else 3) and len(os.listdir(tmp_path)) == 2
    assert saved(4, tmp_path) and loaded(tmp_path) == 4


def test_a_save_that_tidies_late_spares_the_next(tmp_path, interrupt):
    later = interrupt(claim.Claim, "release", lambda: saved(2, tmp_path))
    assert saved(1, tmp_path) and later == [True] and loaded(tmp_path) == 2


def test_an_interrupted_save_does_not_block_the_next(tmp_path, interrupt):
    def stop():
        raise KeyboardInterrupt

    interrupt(save, "write_durably", stop)
    with pytest.raises(KeyboardInterrupt):
        saved(1, tmp_path)
    assert os.listdir(tmp_path) == [] and saved(2, tmp_path)


def test_a_live_job_keeps_the_folder_and_a_killed_one_does_not(tmp_path):
    program = """
import signal, sys, shardwise as sw
from shardwise._training.checkpoint import claim
claim.Claim.commit = lambda *arguments: (print("saving", flush=True), signal.pause())
sw.save_state_dict({"x": sw.tensor([1])}, sys.argv[1])
"""
    assert saved(1, tmp_path)
    with started("-c", program, tmp_path) as job:
        assert job.stdout.readline() == "saving\n"
        assert not saved(2, tmp_path) and loaded(tmp_path) == 1
    assert saved(3, tmp_path) and loaded(tmp_path) == 3 and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("moment", ["verify", "_forms"])
def test_a_load_or_an_export_that_a_save_overtakes_gets_the_new_checkpoint(tmp_path, interrupt, moment):
    folder, output = tmp_path / "checkpoint", tmp_path / "out.safetensors"
    assert saved(1, folder)
    interrupt(reader.Reader, moment, lambda: saved(2, folder))
    assert loaded(folder) == 2
    interrupt(reader.Reader, moment, lambda: saved(3, folder))
    assert main(["export", str(folder), str(output)]) == 0 and load_file(output)["x"].tolist() == [3] * 3


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EBADF])
def test_folders_that_cannot_be_synced(tmp_path, monkeypatch, number):
    def failing_for_folders(number, sync=os.fsync):
        return lambda file: (fail_with(number) if stat.S_ISDIR(os.fstat(file).st_mode) else sync)(file)

    monkeypatch.setattr(os, "fsync", failing_for_folders(number))
    assert saved(1, tmp_path / "new")
    monkeypatch.setattr(os, "fsync", failing_for_folders(errno.EIO))
    with pytest.raises(OSError, match=r"cannot write.*Input/output error"):
        sw.save_state_dict({"x": sw.ones(3)}, tmp_path / "new")
    assert loaded(tmp_path / "new") == 1
