"""A Griffe extension that fills in what the source and the stubs do not show, from the imported package.

Cython's docstrings are not in the stubs, and a function that a factory makes, such as `sw.exp`, reads as a variable.
"""

import importlib
import inspect
from typing import Any

import griffe

import shardwise as sw


class RuntimeDocstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        complete_exports(pkg)
        for name, method in pkg["Tensor"].members.items():
            if not method.docstring and name in sw.__all__:
                method.docstring = griffe.Docstring(f"[`sw.{name}`][shardwise.{name}] of this tensor.", parent=method)


def complete_exports(module: griffe.Module) -> None:
    for name in map(str, module.exports or ()):
        member = module[name]
        complete(
            member.final_target if member.is_alias else member, getattr(importlib.import_module(module.path), name)
        )
    for child in module.members.values():
        if not child.is_alias and child.is_module:
            complete_exports(child)


def complete(static: griffe.Object, live: Any) -> None:
    if static.is_attribute and static.parent.is_module and inspect.isfunction(live):
        module, static = static.parent, griffe.Function(static.name, parameters=parameters(live))
        module.set_member(static.name, static)
    if not static.docstring and (inspect.isroutine(live) or inspect.isgetsetdescriptor(live) or static.is_class):
        static.docstring = griffe.Docstring(live.__doc__, parent=static) if live.__doc__ else None
    if static.is_class and static.filepath.suffix == ".pyi":
        for name, member in static.members.items():
            complete(member, getattr(live, name, None))


def parameters(function: Any) -> griffe.Parameters:
    return griffe.Parameters(
        *(
            griffe.Parameter(
                p.name,
                kind=griffe.ParameterKind(p.kind.description),
                default=None if p.default is p.empty else repr(p.default),
            )
            for p in inspect.signature(function).parameters.values()
        )
    )
