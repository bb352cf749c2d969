"""A pytest plugin: each rank notes each test as it starts and ends, in a file that outlives a crash."""

import json
import os
from pathlib import Path

import pytest

import shardwise as sw

_reports = []


def pytest_runtest_logstart(nodeid):
    _reports.clear()
    _note(nodeid, "started")


@pytest.hookimpl(tryfirst=True)  # before abort_on_failure ends the job
def pytest_runtest_logreport(report):
    _reports.append(report)
    if report.failed:
        _note(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logfinish(nodeid):
    if any(report.failed for report in _reports):
        return
    if skipped := [report for report in _reports if report.skipped]:
        _note(nodeid, "skipped", skipped[0].longrepr[-1] if type(skipped[0].longrepr) is tuple else "")
    else:
        _note(nodeid, "passed", _reports[-1].capstdout)
    sw.barrier()  # or a rank that ran ahead and failed would end the job with another still in this test


def _note(test, outcome, text=""):
    with Path(os.environ["TEST_JOURNAL"], f"{sw.get_rank()}.jsonl").open("a") as journal:
        journal.write(json.dumps([test, outcome, text]) + "\n")
