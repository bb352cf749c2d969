"""Write api.md and op-reference.md from the source's signatures and docstrings. `make reference` runs it."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shardwise as sw
from shardwise._insight.catalogue import kernels_and_rule
from shardwise.core.registry import registry

NOTICE = "Generated from the source by `make reference`."
MODULES = {"sw": sw, "nn": sw.nn, "F": sw.nn.functional, "optim": sw.optim, "sw.testing": sw.testing}


def api() -> Iterator[str]:
    yield "# API reference"
    yield f"{NOTICE} What is not named here or in [plugin-reference.md](plugin-reference.md) is private."
    for prefix, module in MODULES.items():
        yield f"## `{module.__name__}`"
        members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        yield "\n".join(
            item(f"{prefix}.{name}", member)
            for name, member in members.items()
            if not inspect.isclass(member) and not inspect.ismodule(member)
        )
        for name, member in members.items():
            if inspect.isclass(member):
                yield from class_section(f"{prefix}.{name}", member)


def class_section(name: str, cls: type) -> Iterator[str]:
    yield f"### `{name}{parameters(cls)}`"
    yield description(cls)
    # A public base has a section of its own.
    public = {member for module in MODULES.values() for member in vars(module).values() if inspect.isclass(member)}
    inherited = {key for base in cls.__mro__[1:] if base in public or is_foreign(base) for key in dir(base)}
    keys = sorted(key for key in dir(cls) if not key.startswith("_") and key not in inherited)
    yield "\n".join(item(f".{key}", inspect.getattr_static(cls, key), is_method=True) for key in keys)


def op_reference() -> Iterator[str]:
    registry.load()
    yield "# Op reference"
    yield (
        f"{NOTICE} Each is `sw.ops.<name>`, and `shardwise ops` lists installed ones too. "
        "[plugin-reference.md](plugin-reference.md) explains the rules."
    )
    for plugin in registry.plugins:
        names = sorted(name for name in registry.table if registry.owner(name) is plugin and not name.startswith("_"))
        if names and registry.table[names[0]].schema.module.startswith("shardwise."):
            yield f"## {plugin.name}"
            yield "\n".join(map(op_item, names))


def op_item(name: str) -> str:
    kernels, rule = kernels_and_rule(op := registry.table[name])
    facts = f"Kernels: {kernels}. Rule: {re.sub(r'Factors[(].*', lambda found: f'`{found[0]}`', rule)}."
    return f"{item(name, op.function)}\n  {facts if kernels != '-' else f'Rule: {rule}.'}"


def item(name: str, member: Any, is_method: bool = False) -> str:
    is_function = inspect.isroutine(member)
    text = description(member) if is_function or inspect.isdatadescriptor(member) else ""
    heading = f"- `{name}{parameters(member, is_method) if is_function else ''}`"
    return "\n".join(f"  {line}".rstrip() for line in f"{heading}{': ' * bool(text)}{text}".split("\n")).lstrip()


def parameters(function: Any, is_method: bool = False) -> str:
    """Without annotations, whose spelling depends on the Python version."""
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:
        return ""
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in declared[is_method:]]))


def description(member: Any) -> str:
    return inspect.cleandoc(member.__doc__ or "")


def is_foreign(cls: type) -> bool:
    return not cls.__module__.startswith("shardwise")


def pages() -> dict[str, str]:
    parts = {"api.md": api(), "op-reference.md": op_reference()}
    return {name: "\n\n".join(filter(None, paragraphs)) + "\n" for name, paragraphs in parts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        Path(__file__).with_name(page).write_text(text)
