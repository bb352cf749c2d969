"""Whatever happens to the kernel cache, kernels give the right values."""

import errno
import os
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from shardwise.kernels.runtime import jit

DAMAGES = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "start zeroed": lambda data: bytes(512) + data[512:],
    "code zeroed": lambda data: data[:1024] + bytes(512) + data[1536:],
    "one bit flipped": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
}


def triple(x):
    return 3 * x


def was_loaded(value=1.5):
    """Runs the kernel as a new process would."""
    kernel = jit.compiled(triple)
    assert kernel(value) == 3 * value
    return bool(kernel.stats.cache_hits)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "CACHE", tmp_path / "cache")
    return jit.CACHE


def files(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_replaced(cache, damage):
    assert not was_loaded() and was_loaded()
    (path,) = files(cache)
    path.write_bytes(damage(path.read_bytes()))
    assert not was_loaded() and was_loaded()


def test_another_signature_s_file_is_not_loaded(cache):
    assert not was_loaded(1.5) and not was_loaded(np.int64(2))
    shutil.copy(*files(cache))
    assert sorted([was_loaded(1.5), was_loaded(np.int64(2))]) == [False, True]


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_costs_nothing_but_the_saving(cache, room):
    with files_limited_to(room):
        assert not was_loaded()
    assert not files(cache)
    assert not was_loaded() and was_loaded()


def test_a_folder_that_is_lost_while_the_job_runs(cache):
    kernel = jit.compiled(triple)
    shutil.rmtree(cache)
    cache.touch()
    assert kernel(2.0) == 6
    assert not was_loaded() and not was_loaded()


@pytest.mark.parametrize("call", ["fcntl.flock", "os.makedirs"])
def test_a_file_system_that_starts_to_refuse(monkeypatch, call):
    def refuse(*arguments, **options):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(call, refuse)
    assert not was_loaded()
