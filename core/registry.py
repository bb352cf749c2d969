"""Every op by name. pluggy fills the table at the first lookup, so that plugins may be imported in any order."""

import importlib
import threading
from typing import Any

import pluggy

from shardwise.core import hookspecs


class Ops:
    """The registered ops, as attributes. Names with a leading underscore are their plugin's own business."""

    def __getattr__(self, name: str) -> Any:
        # Only reached on a miss: a registered op is an ordinary instance attribute.
        if not name.startswith("__"):
            _load()
        if name not in vars(self):
            raise AttributeError(f"no op is named {name!r}; is the plugin that provides it installed?")
        return vars(self)[name]

    def __dir__(self) -> list[str]:
        _load()
        return list(vars(self))


ops = Ops()
builtin_plugins: list[str] = []  # module names, given by the package that bundles them
_lock = threading.RLock()


def _load() -> None:
    with _lock:
        if vars(ops):
            return
        manager = pluggy.PluginManager(hookspecs.PROJECT)
        manager.add_hookspecs(hookspecs)
        for name in builtin_plugins:
            manager.register(importlib.import_module(name), name)
        manager.load_setuptools_entrypoints(hookspecs.PROJECT)
        manager.check_pending()
        table: dict[str, Any] = {}
        for provided in manager.hook.register_ops():
            for op in provided:
                if table.setdefault(op.name, op) is not op:
                    raise RuntimeError(f"{table[op.name].__module__} and {op.__module__} both register op {op.name!r}")
        vars(ops).update(table)
