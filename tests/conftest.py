import gc
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from support.helpers import WORLD, on_rank_0
from support.launching import ROOT, mpi  # noqa: F401  (a fixture)

import shardwise as sw

# Container images often set this, and then each of the many processes that the tests start compiles Shardwise anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Plans must not depend on what has been measured here.
os.environ["SHARDWISE_MACHINE"] = str(ROOT / "tests" / "data" / "machine.json")
# A shell makes its background jobs ignore Ctrl-C, which the jobs that the tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# `python -m pytest` puts the root on the path, where transformers would take `kernels/` for its package of that name.
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != ROOT.resolve()]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Ranks end at the same moment, and would race to tidy up the temporary folder that all runs of pytest share."""
    if WORLD > 1 and not config.option.basetemp:
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.option.basetemp = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_collection_modifyitems(items):
    """The longest jobs go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_on_ranks.py")


def pytest_collection_finish():
    """What has been imported stays for good, and need not be searched for garbage again and again."""
    gc.freeze()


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
