"""Packages that import their modules on first use, so that a job on the CPU never loads numba.cuda."""

import importlib
from collections.abc import Callable
from typing import Any


def submodules_of(package: str) -> Callable[[str], Any]:
    """The package's `__getattr__`."""

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return importlib.import_module(f"{package}.{name}")

    return find
