"""Finding the plugins that are installed, and calling one plugin's hooks."""

import sys
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from shardwise.core.opdef import hookspecs


def installed(builtin: Iterable[str]) -> list[EntryPoint]:
    """The built-in plugins and then the others, in an order that does not depend on the file system."""
    own = [EntryPoint(module, module, hookspecs.PROJECT) for module in builtin]
    return own + sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: (entry.name, entry.value))


def is_being_imported(entry: EntryPoint) -> bool:
    """Whether this thread is partway through importing the plugin's package, whose hooks may then not exist yet."""
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "<module>" and module.partition(".")[0] == entry.module.partition(".")[0]:
            return True
        frame = frame.f_back
    return False


def hooks_of(plugin: Any, name: str) -> Any:
    """A caller of this plugin's hooks alone, so that whatever goes wrong in them is known to be its fault."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    known = sorted(vars(manager.hook))
    manager.register(plugin, name)
    implemented = [caller.name for caller in manager.get_hookcallers(plugin) or ()]
    if misspelt := [hook for hook in implemented if hook not in known]:
        raise TypeError(f"hook: there is none named {misspelt[0]!r}; the hooks are {known}")
    if not implemented:
        raise TypeError(f"hook: it implements none of {known}; decorate them with @shardwise.hookimpl")
    return manager.hook
