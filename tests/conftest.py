import sys

import pytest

import shardwise as sw


@pytest.fixture(autouse=True)
def fresh_state():
    sw.manual_seed(0)
    yield
    sw.set_default_dtype("float32")


def pytest_runtest_logreport(report):
    """Under mpiexec, a rank that fails would leave the others waiting in a collective."""
    if report.failed and sw.get_world_size() > 1:
        print(f"\nrank {sw.get_rank()}: {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        sys.excepthook(AssertionError, AssertionError(report.nodeid), None)  # ends the job
