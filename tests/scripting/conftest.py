from contextlib import contextmanager

import pytest

import shardwise as sw


@pytest.fixture
def fails(monkeypatch):
    """`with fails(words):` requires the block to exit as `fail` does: with one line, on rank 0 only."""
    monkeypatch.setattr("sys.argv", ["some/folder/job.py"])

    @contextmanager
    def fails(words):
        with pytest.raises(SystemExit) as raised:
            yield
        if sw.get_rank() == 0:
            (line,) = raised.value.code.splitlines()
            assert line.startswith("job.py: error: ") and words in line
        else:
            assert raised.value.code == 1

    return fails
