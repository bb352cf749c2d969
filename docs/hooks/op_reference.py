"""A MkDocs hook that appends the registry's public ops to op-reference.md."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import shardwise as sw
from shardwise._cli.catalogue import kernels_and_rule
from shardwise.core.opdef.registry import registry


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return "\n\n".join([markdown, *paragraphs()]) if page.file.src_uri == "op-reference.md" else markdown


def paragraphs() -> Iterator[str]:
    registry.load()
    for plugin in registry.builtin:
        yield f"## `{plugin}`"
        for name, op in sorted(registry.table.items()):
            if registry.owner(name).name == plugin and not name.startswith("_"):
                kernels, rule = kernels_and_rule(op)
                untyped = [p.replace(annotation=p.empty) for p in inspect.signature(op.function).parameters.values()]
                yield f"### `{name}`"
                yield f"```python\n{name}{inspect.Signature(untyped)}\n```"
                yield inspect.getdoc(op.function) or (getattr(sw, name).__doc__ if name in sw.__all__ else "")
                yield f"Kernels: {kernels}." if kernels != "-" else ""
                yield "Rule: " + re.sub(r"Factors\(.*", r"`\g<0>`", rule) + "."
