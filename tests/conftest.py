import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support.helpers import on_rank_0
from support.launching import mpi  # noqa: F401  (a fixture)

import shardwise as sw

# Container images often set this, and then each of the many processes that the tests start compiles Shardwise anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def fresh_state():
    sw.manual_seed(0)
    yield
    sw.set_default_dtype("float32")


@pytest.fixture
def shared_folder():
    """As `tmp_path`, but the same on all ranks."""
    path = Path(on_rank_0(tempfile.mkdtemp))
    yield path
    on_rank_0(lambda: shutil.rmtree(path))
