"""From a model's JSON files to its family and its `Config`."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.core.errors import naming
from shardwise.core.opdef import discovery
from shardwise.core.opdef.registry import registry
from shardwise.models import _families
from shardwise.models._config import Config, Settings
from shardwise.models._family import Family
from shardwise.models._hub import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, StrPath, fetch, read_json


class Description(NamedTuple):
    family: Family
    config: Config
    settings: dict[str, Any]  # the config.json as it was given, to be saved again
    folder: Path | None


def families() -> dict[str, Family]:
    """The built-in families and those of plugins, by `model_type`. A plugin's replaces a built-in one."""
    registry.load()
    found: dict[str, Family] = {}
    for hooks in [discovery.hooks_of(_families, __name__), *(plugin.hooks for plugin in registry.plugins)]:
        for provided in hooks.register_families():
            if not isinstance(provided, list | tuple) or not all(isinstance(family, Family) for family in provided):
                raise TypeError(f"register_families must return a list of models.Family, and returned {provided!r}")
            found |= {family.model_type: family for family in provided}
    return found


def read_config(source: StrPath | Mapping[str, Any], *, revision: str | None = None) -> Config:
    """The `Config` of a hub id, a folder, a config.json or a dict like one. No weights are downloaded or read."""
    with naming("read_config"):
        return describe_model(source, revision).config


def describe_model(source: StrPath | Mapping[str, Any], revision: str | None = None) -> Description:
    if isinstance(source, Mapping):
        return _described(json.loads(json.dumps(dict(source))), {}, None)
    if os.path.isfile(source):
        return _described(read_json(Path(source)), {}, None)
    folder = fetch(source, revision=revision, weights=False)
    if not (folder / CONFIG).is_file():
        is_adapter = (folder / ADAPTER_CONFIG).is_file()
        remedy = "it is an adapter, so open its base model and call load_lora" if is_adapter else "name a model"
        raise FileNotFoundError(f"{os.fspath(source)!r} has no {CONFIG}; {remedy}")
    generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).is_file() else {}
    return _described(read_json(folder / CONFIG), generation, folder)


def _described(given: dict[str, Any], generation: dict[str, Any], folder: Path | None) -> Description:
    known = families()
    if not isinstance(kind := given.get("model_type"), str) or kind not in known:
        raise ValueError(f"model_type={kind!r} is not implemented; the families are {', '.join(sorted(known))}")
    if given.get("quantization_config") is not None:
        raise ValueError("quantization_config is not implemented; use the model's unquantized weights")
    family = known[kind]
    settings = Settings({**family.defaults, **given})
    tokens = Settings(settings | {key: value for key, value in generation.items() if value is not None})
    config = replace(
        family.configure(settings),
        initializer_range=settings.number("initializer_range", 0.02),
        eos_token_ids=tokens.integers("eos_token_id"),
        pad_token_id=next((token for token in tokens.integers("pad_token_id") if token >= 0), None),
    )
    return Description(family, config, given, folder)
