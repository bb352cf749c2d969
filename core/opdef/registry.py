"""Every op by name. The table fills at the first lookup, never during import, so imports may come in any order.

A plugin is installed whole or not at all, and one that fails leaves the others working.
"""

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import EntryPoint
from types import SimpleNamespace
from typing import Any

from shardwise.core.opdef import discovery
from shardwise.core.opdef.hookspecs import hookimpl
from shardwise.core.tensor.spellings import name_hint
from shardwise.dist.runtime.process import this_process


class PluginWarning(UserWarning):
    """An installed plugin could not be loaded."""


@dataclass(eq=False)
class Plugin:
    name: str
    version: str
    is_builtin: bool = False
    hooks: Any = None
    ops: list[Any] = field(default_factory=list)


class Ops:
    """The registered ops, as attributes. Names with a leading underscore are private to their package."""

    def __getattr__(self, name: str) -> Any:
        # Only reached on a miss: once all plugins have loaded, each op is an ordinary instance attribute.
        if name.startswith("__"):
            raise AttributeError(name)
        return registry.find(name)

    def __dir__(self) -> list[str]:
        registry.load()
        return list(registry.table)


class Registry:
    def __init__(self) -> None:
        self.builtin: list[str] = []  # module names, given by the package that bundles them
        self.plugins: list[Plugin] = []
        self.table: dict[str, Any] = {}
        self.failures: list[str] = []
        self._waiting: list[EntryPoint] | None = None
        self._lock, self._depth, self._complete, self._reported = threading.RLock(), 0, False, 0

    def find(self, name: str) -> Any:
        self.load()
        if name not in self.table:
            hint = "".join(f"\n{failure}" for failure in self.failures) or " Is the plugin that provides it installed?"
            raise AttributeError(f"no op is named {name!r}{name_hint(name)}.{hint}")
        return self.table[name]

    def owner(self, name: str) -> Plugin:
        return next(plugin for plugin in reversed(self.plugins) if self.table[name] in plugin.ops)

    def load(self) -> None:
        """Load the installed plugins. One may look ops up while it is imported, so this can be entered again."""
        if self._complete:
            return
        with self._lock:
            if self._complete:  # by the thread that this one waited for
                return
            self._depth += 1
            try:
                self._admit_waiting()
                if self._depth == 1 and not self._waiting:
                    self._finish_admitted()
            finally:
                self._depth -= 1
            unreported, self._reported = self.failures[self._reported :], len(self.failures)
        for failure in unreported:
            warnings.warn(failure, PluginWarning, stacklevel=2)

    def register(self, provider: Any, name: str) -> None:
        self.load()
        plugin = Plugin(name, "")
        with self._lock:
            try:
                self._admit(plugin, provider)
                if failure := self._try_finishing([plugin]):
                    raise failure[1]
            finally:
                self._publish()

    def describe(self) -> str:
        """A line for each plugin, for ranks to compare."""
        self.load()
        others = [plugin for plugin in self.plugins if not plugin.is_builtin]
        return "\n".join(f"{p.name}{p.version and ' '}{p.version} ({' '.join(o.name for o in p.ops)})" for p in others)

    def _admit_waiting(self) -> None:
        if self._waiting is None:
            self._waiting = discovery.installed(self.builtin)
        while ready := [e for e in self._waiting if e.value in self.builtin or not discovery.is_being_imported(e)]:
            entry = ready[0]
            self._waiting.remove(entry)
            plugin = Plugin(entry.name, entry.dist.version if entry.dist else "", entry.value in self.builtin)
            try:
                self._admit(plugin, entry.load())
            except KeyboardInterrupt:  # in a notebook, the next lookup tries again
                self._waiting.insert(0, entry)
                raise
            except (Exception, SystemExit) as error:
                self._note_failure(plugin, error)

    def _admit(self, plugin: Plugin, provider: Any) -> None:
        """Put a plugin's ops in the table, or raise and change nothing."""
        plugin.hooks = discovery.hooks_of(provider, plugin.name)
        for provided in plugin.hooks.register_ops():
            found = list(provided) if isinstance(provided, Iterable) else [None]
            if not all(hasattr(op, "schema") for op in found):
                raise TypeError(f"register_ops: it must return a list of ops, and returned {provided!r}")
            plugin.ops += found
        # One op may replace another. A script may also replace a replacement, as when a notebook's cell runs again.
        claims: dict[tuple[str, bool], tuple[Any, Plugin]] = {}
        for owner in [*self.plugins, plugin]:
            for op in owner.ops:
                rival, holder = claims.setdefault((op.name, op.override), (op, owner))
                if rival is not op and owner is plugin and not (op.override and self._complete):
                    remedy = "only one plugin may override it" if op.override else "rename it, or set override=True"
                    raise op.schema.error("name", f"{holder.name} has taken it; {remedy}")
        self._set_plugins([*self.plugins, plugin])

    def _finish_admitted(self) -> None:
        while failure := self._try_finishing(self.plugins):
            self._note_failure(*failure)
        self._complete = True
        self._publish()

    def _try_finishing(self, plugins: list[Plugin]) -> tuple[Plugin, Exception] | None:
        """Link, extend and validate, each for all plugins before the next, so that their order does not matter.

        If one fails, it is dropped and all of this is undone, since others may have built on what it did.
        """
        # Trying the built-in ops on their samples would slow every start, and the project's checks do more.
        outside = [plugin for plugin in plugins if not plugin.is_builtin]
        undo = [op.snapshot() for plugin in self.plugins for op in plugin.ops] if outside else []
        steps = [(plugin, partial(op.link, self.table)) for plugin in plugins for op in plugin.ops]
        steps += [(plugin, partial(self._extend, plugin)) for plugin in plugins]
        steps += [(plugin, op.validate) for plugin in outside for op in plugin.ops]
        for plugin, step in steps:
            try:
                step()
            except Exception as error:
                for restore in undo:
                    restore()
                self._set_plugins([other for other in self.plugins if other is not plugin])
                return plugin, error
        return None

    def _extend(self, plugin: Plugin) -> None:
        """Try out the rules and infer-meta that a plugin supplies at once, while it is clear whose they are."""

        def parts(op: Any) -> tuple[Any, Any]:
            return getattr(op, "infer", None), getattr(op, "spmd", None)

        before = {op: parts(op) for op in self.table.values()}
        plugin.hooks.extend_ops(ops=ops)
        for op, earlier in before.items():
            if parts(op) != earlier and op.infer is not None:
                op.validate()

    def _set_plugins(self, plugins: list[Plugin]) -> None:
        provided = [op for plugin in plugins for op in plugin.ops]
        self.plugins, self.table = plugins, {op.name: op for op in sorted(provided, key=lambda op: op.override)}

    def _note_failure(self, plugin: Plugin, error: BaseException) -> None:
        self.failures.append(f"plugin {plugin.name} was not loaded: {type(error).__name__}: {error}")
        if plugin.is_builtin:
            raise error

    def _publish(self) -> None:
        if self._complete:
            for name in vars(ops).keys() - self.table.keys():
                delattr(ops, name)
            vars(ops).update(self.table)


def register(*items: Any) -> None:
    """Register ops, or objects with hooks, from a script or a notebook. Every rank must make the same call."""
    declared = [item for item in items if hasattr(item, "schema")]
    if declared:
        registry.register(SimpleNamespace(register_ops=hookimpl(lambda: declared)), declared[0].__module__)
    for item in items:
        if not hasattr(item, "schema"):
            registry.register(item, getattr(item, "__name__", type(item).__name__))


ops = Ops()
"""Every registered op, as an attribute: `ops.matmul(x, y)`."""
registry = Registry()
this_process.describe_plugins = registry.describe
