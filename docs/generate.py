"""Write api.md and op-reference.md from the source's signatures and docstrings. `make reference` runs it."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shardwise as sw
from shardwise._cli.catalogue import kernels_and_rule
from shardwise.core.opdef.registry import registry

NOTICE = "Generated from the source by `make reference`."
MODULES = {"sw": sw, "nn": sw.nn, "F": sw.nn.functional, "optim": sw.optim, "sw.testing": sw.testing}


def api() -> Iterator[str]:
    yield "# API reference"
    yield f"{NOTICE} What neither this nor another page of the manual names is private."
    owners: dict[Any, str] = {}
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
                yield from class_section(f"{prefix}.{name}", member, owners)
    for module in (sw.core, sw.dist):
        yield f"## `{module.__name__}`, for plugins"
        names = sorted({*module.__all__} - {*sw.__all__}, key=str.lower)
        yield "\n".join(item(name, getattr(module, name)) for name in names)


def class_section(name: str, cls: type, owners: dict[Any, str]) -> Iterator[str]:
    """`owners` has the class under which each method was listed, so that an inherited one is listed once."""
    yield f"### `{name}{parameters(cls)}`"
    yield description(cls)
    public = {member for module in MODULES.values() for member in vars(module).values() if inspect.isclass(member)}
    bases = [base for base in cls.__mro__[1:] if base in public or is_foreign(base)]
    hidden = {*getattr(cls, "_fields", ()), *getattr(cls, "__dataclass_fields__", ())}.union(*map(dir, bases))
    members = {key: inspect.getattr_static(cls, key) for key in dir(cls) if key[0] != "_" and key not in hidden}
    own = {key: member for key, member in members.items() if owners.setdefault(member, name) == name}
    yield "\n".join(item(f".{key}", member, is_method=True) for key, member in own.items())
    if shared := [key for key in members if key not in own]:
        yield f"It has {', '.join(f'`{key}`' for key in shared)} as `{owners[members[shared[0]]]}` does."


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
    heading = item(name, op.function)
    if not op.function.__doc__ and hasattr(sw, name):
        heading += f": As `sw.{name}`."
    return f"{heading}\n  {facts if kernels != '-' else f'Rule: {rule}.'}"


def item(name: str, member: Any, is_method: bool = False) -> str:
    is_function = inspect.isroutine(member)
    has_text = is_function or inspect.isdatadescriptor(member) or (type(member) is type and not is_foreign(member))
    text = description(member) if has_text else ""
    heading = f"- `{name}{parameters(member, is_method) if is_function else ''}`"
    return "\n".join(f"  {line}".rstrip() for line in f"{heading}{': ' * bool(text)}{text}".split("\n")).lstrip()


def parameters(function: Any, is_method: bool = False) -> str:
    """Without annotations, whose spelling depends on the Python version."""
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:
        return ""
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in declared[is_method:]])
    return re.sub(r"<.*?>", "...", re.sub(r"<class '(.*?)'>", r"\1", str(plain)))


def description(member: Any) -> str:
    """A paragraph with aligned columns is shown as it is."""
    paragraphs = inspect.cleandoc(member.__doc__ or "").split("\n\n")
    return "\n\n".join(f"```text\n{text}\n```" if re.search(r"\S  |^ |\n\w+: ", text) else text for text in paragraphs)


def is_foreign(cls: type) -> bool:
    return not cls.__module__.startswith("shardwise")


def pages() -> dict[str, str]:
    parts = {"api.md": api(), "op-reference.md": op_reference()}
    return {name: "\n\n".join(filter(None, paragraphs)) + "\n" for name, paragraphs in parts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        Path(__file__).with_name(page).write_text(text)
