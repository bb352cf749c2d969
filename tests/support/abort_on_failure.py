"""A pytest plugin: under mpiexec, a rank that fails would leave the others waiting in a collective."""

import sys

import shardwise as sw


def pytest_runtest_logreport(report):
    if report.failed and sw.get_world_size() > 1:
        print(f"\nrank {sw.get_rank()}: {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        sys.excepthook(AssertionError, AssertionError(report.nodeid), None)  # ends the job
