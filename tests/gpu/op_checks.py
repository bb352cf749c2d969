"""The checker on CUDA, as a test for each op, the example plugins' too."""

import importlib
import sys

import pytest
from support.launching import ROOT

import shardwise as sw

for folder in sorted((ROOT / "examples" / "plugins").iterdir()):
    sys.path.append(str(folder))
    plugin = importlib.import_module(f"shardwise_{folder.name}")
    if not all(hasattr(sw.ops, op.name) for op in plugin.register_ops()):  # it may be installed
        sw.register(plugin)


@pytest.mark.parametrize("name", dir(sw.ops))
def test_op(name):
    print(sw.testing.check_op(name, device="cuda"))
