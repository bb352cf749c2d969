"""Whatever happens to the kernel cache, kernels give the right values."""

import errno
import inspect
import os
import resource
import shutil
from contextlib import contextmanager

import numba
import numpy as np
import pytest
from support.launching import succeeds

from shardwise.kernels.runtime import jit
from shardwise.kernels.runtime.cache import usage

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
    monkeypatch.setattr("shardwise.kernels.runtime.cache.FOLDER", tmp_path / "cache")
    return tmp_path / "cache"


def files(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_replaced(cache, damage):
    assert not was_loaded() and was_loaded()
    (path,) = files(cache)
    path.write_bytes(damage(path.read_bytes()))
    assert not was_loaded() and was_loaded()


def test_usage_counts_the_kernels_and_not_their_locks(cache):
    assert not was_loaded(1.5) and not was_loaded(np.int64(2))
    assert usage() == (str(cache), 2, sum(path.stat().st_size for path in files(cache)))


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
    assert kernel(1) == 3
    shutil.rmtree(cache)
    cache.touch()
    assert kernel(2.0) == 6
    assert not was_loaded() and not was_loaded()


@pytest.mark.parametrize("call", ["fcntl.flock", "os.mkdir"])
def test_a_file_system_that_starts_to_refuse(monkeypatch, call):
    def refuse(*arguments, **options):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(call, refuse)
    assert not was_loaded()


def test_numba_s_private_api_is_where_the_cache_expects_it():
    from numba.core import caching, compiler, runtime

    dispatcher = numba.njit(triple)
    assert type(dispatcher._cache) is caching.NullCache
    assert [*inspect.signature(caching.NullCache.load_overload).parameters] == ["self", "sig", "target_context"]
    assert [*inspect.signature(caching.NullCache.save_overload).parameters] == ["self", "sig", "cres"]
    dispatcher(1.0)
    (result,) = dispatcher.overloads.values()
    assert len(result._reduce()) + 1 == len(inspect.signature(compiler.CompileResult._rebuild).parameters)
    assert "MemInfo_alloc" in runtime._nrt_python.c_helpers and len(dispatcher.targetctx.codegen().magic_tuple()) == 3
    assert not was_loaded() and was_loaded()


def scaled_by(factor):
    kernel = jit.compiled(lambda x: factor[0] * x)
    return kernel(2.0), bool(kernel.stats.cache_hits)


def test_closures_are_told_apart_by_what_they_hold():
    factors = [(2,), (3,), np.array([4]), np.array([5])]
    assert [scaled_by(factor) for factor in factors] == [(4, False), (6, False), (8, False), (10, False)]
    assert [scaled_by(factor) for factor in factors] == [(4, True), (6, True), (8, True), (10, True)]


def test_a_kernel_without_a_source_file_is_not_cached(cache):
    namespace = {"__name__": "typed_in"}
    exec("def halve(x): return x / 2", namespace)
    assert jit.compiled(namespace["halve"])(3.0) == 1.5 and not files(cache)


def test_a_file_that_changed_after_the_process_started_is_not_cached(cache, tmp_path, monkeypatch):
    (tmp_path / "edited.py").write_text("def halve(x): return x / 2")
    monkeypatch.syspath_prepend(tmp_path)
    assert jit.compiled(__import__("edited").halve)(3.0) == 1.5 and not files(cache)


PROJECT = {
    "main.py": """
import sys, numpy as np, beside
from outside.loops import shifted
from shardwise.kernels.runtime.jit import compiled
SCALE = int(sys.argv[1])

@compiled
def scaled(x):
    return np.full(1, SCALE * beside.double(x))

print(scaled(1)[0], shifted(1), *(len(kernel.stats.cache_hits) for kernel in (scaled, shifted)))
""",
    "beside.py": "import numba\ndouble = numba.njit(lambda x: 2 * x)",
    "outside/__init__.py": "",
    "outside/unrelated.py": "",
    "outside/loops.py": """
from shardwise.kernels.runtime.jit import compiled
from . import (
    overloads,
)
from .declared import shift
shifted = compiled(lambda x: shift(x))
""",
    "outside/declared.py": "def shift(x): ...",
    "outside/overloads.py": """
from numba.extending import overload
from outside.declared import shift
from outside.constants import STEP
overload(shift)(lambda x: lambda x: x + STEP)
""",
    "outside/constants.py": "STEP = 10",
}


def test_an_edit_discards_only_the_kernels_that_it_can_affect(tmp_path):
    def run(checkout, scale, edits):
        for name, source in (PROJECT | edits).items():
            (tmp_path / checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / checkout / name).write_text(source)
        printed = succeeds(str(tmp_path / checkout / "main.py"), str(scale), env={"NUMBA_CACHE_DIR": str(tmp_path)})
        return [int(word) for word in printed.stdout.split()]

    assert run("first", 1, {}) == [2, 11, 0, 0]
    assert run("moved", 1, {"outside/unrelated.py": "edited = True"}) == [2, 11, 1, 1]
    assert run("callee", 1, {"beside.py": PROJECT["beside.py"].replace("2", "3")}) == [3, 11, 0, 1]
    assert run("constants", 4, {"outside/constants.py": "STEP = 20"}) == [8, 21, 0, 0]
