"""The files of a model or an adapter, and getting them from the Hugging Face Hub."""

import json
import os
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

from shardwise._training.checkpoint.phases import Phases
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.dist.runtime.world import get_rank

StrPath = str | os.PathLike[str]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# These go wherever the model goes. The last is downloaded last, so that in the cache it vouches for the others.
COMPANIONS = (
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer.json",
)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def fetch(source: StrPath, *, revision: str | None = None, weights: bool = True) -> Path:
    """The local folder of a model or an adapter, which is named by its folder or by its id on the Hugging Face Hub.

    For a hub id every rank must call it, and one rank on each machine downloads. What is in the cache is used with no
    request to the hub, so name a `revision` to get a newer one. Unless `weights`, only the config and the tokenizer's
    files are downloaded.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"the source must be a hub id or a folder, got {type(source).__name__}")
    if is_local(source):
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"there is no folder {os.fspath(source)!r}")
        if revision is not None:
            raise ValueError(f"{os.fspath(source)!r} is a folder, which has no revisions; leave revision out")
        return folder.absolute()
    repository, phases = _Repository(str(source), revision), Phases("fetch", source)
    hosts = all_gather_json(socket.gethostname(), "in fetch")
    leader = hosts.index(hosts[get_rank()])

    def by_leaders(work: Callable[[], Any]) -> list[Any]:
        return phases.run(_patiently(work if get_rank() == leader else lambda: None).result)

    folders = by_leaders(repository.small_files)
    if len(commits := {Path(folder).name for folder in folders if folder}) > 1:
        raise ValueError(f"the machines have cached different revisions of {source!r}; name one of {sorted(commits)}")
    for name in by_leaders(repository.shards)[leader] if weights else ():
        by_leaders(partial(repository.require, name))
    return Path(folders[leader])


def _patiently(work: Callable[[], Any]) -> Future[Any]:
    """The outcome of `work`, once it has ended on all ranks.

    They meet every second meanwhile, or the guard would take a long download for a rank that hangs.
    """
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up the exit after Ctrl-C
    while not all(all_gather_json(bool(wait([outcome], timeout=1).done), "in fetch")):
        pass
    return outcome


def is_local(source: StrPath) -> bool:
    return not isinstance(source, str) or os.path.exists(source) or not _HUB_ID.fullmatch(source)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{str(path)!r} must hold a JSON object")
    return value


def shard_names(index: Path) -> list[str]:
    """The files that an index lists."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(n, str) and n == Path(n).name for n in files.values()):
        raise ValueError(f"the weight_map of {str(index)!r} must map tensors to the names of files beside it")
    return sorted(set(files.values()))


def no_weights(source: StrPath) -> FileNotFoundError:
    return FileNotFoundError(
        f"{os.fspath(source)!r} has no {WEIGHTS} and no {INDEX}. Pickled weights, such as pytorch_model.bin, are "
        f"never read; convert them with transformers' save_pretrained"
    )


class _Repository:
    """One rank's view of a repository on the hub. All files come from the commit of the first."""

    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError:
            raise ImportError(
                f"{name!r} is no folder, and downloading it needs huggingface_hub: pip install 'shardwise[models]'"
            ) from None
        self._hub, self._errors, self._name, self._revision = huggingface_hub, errors, name, revision
        self._is_adapter = False

    def small_files(self) -> str:
        """Get the config and the tokenizer, and return the folder."""
        config = self._first(CONFIG, ADAPTER_CONFIG)
        if config is None:
            raise FileNotFoundError(f"there is no such folder, and on the hub no such model with a {CONFIG}")
        self._revision, self._is_adapter = config.parent.name, config.name == ADAPTER_CONFIG
        # The cache does not always record that a file does not exist, so a complete model must not ask for any.
        has_tokenizer = bool(self._cached(COMPANIONS[-1]))
        has_weights = any(map(self._cached, (WEIGHTS, INDEX, ADAPTER_WEIGHTS)))
        try:
            for name in () if has_tokenizer and has_weights else COMPANIONS:
                self._first(name)
        except ConnectionError:
            if not (has_tokenizer or has_weights):  # either is of use offline
                raise
        return str(config.parent)

    def shards(self) -> list[str]:
        """Get the weights if they are one file. Otherwise get their index, and return the files that it lists."""
        if self._is_adapter:
            return [ADAPTER_WEIGHTS]
        if (found := self._first(WEIGHTS, INDEX)) is None:
            raise no_weights(self._name)
        return shard_names(found) if found.name == INDEX else []

    def require(self, name: str) -> None:
        if self._first(name) is None:
            raise FileNotFoundError(f"the repository has no {name}")

    def _first(self, *names: str) -> Path | None:
        """The first of these files that is cached, or else the first that the repository has."""
        found = (get(name) for get in (self._cached, self._downloaded) for name in names)
        return next(filter(None, found), None)

    def _cached(self, name: str) -> Path | None:
        path = self._hub.try_to_load_from_cache(self._name, name, revision=self._revision)
        return Path(path) if isinstance(path, str) else None

    def _downloaded(self, name: str) -> Path | None:
        try:
            return Path(self._hub.hf_hub_download(self._name, name, revision=self._revision))
        except self._errors.LocalEntryNotFoundError as error:
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None  # from a mirror, which lacks the header by which the hub says that a file does not exist
            raise ConnectionError(
                f"there is no such folder, {name} is not in the cache, and the hub did not serve it "
                f"({error.__cause__ or error})"
            ) from None
        except self._errors.EntryNotFoundError:
            return None
