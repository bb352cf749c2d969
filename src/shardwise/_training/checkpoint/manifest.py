"""A checkpoint's manifest: what it holds, and where. Nothing in one is believed until it has been checked here."""

import hashlib
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from shardwise._training.checkpoint.files import SAFETENSORS_NAMES
from shardwise._training.checkpoint.leaves import key_of
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.meta import checked_shape
from shardwise.dist.layout.tiling import Box, Shape

NAME, FORMAT, VERSIONS = "manifest.json", "shardwise-checkpoint", (1, 2)
MAX_BYTES = 2**30
SHARD_NAME = re.compile(r"save-(\d{1,18})-rank-\d{1,9}\.safetensors")
RECEIPT_NAME = re.compile(
    r"save-(\d{1,18})-rank-(?P<rank>\d{1,9})-(?P<token>[0-9a-f]{16})-(?P<bytes>\d+)-(?P<sha256>[0-9a-f]+)\.written"
)

_DTYPES = {dtype.name: dtype for dtype in SAFETENSORS_NAMES}


class StoredPiece(NamedTuple):
    file: str
    box: Box
    term: int


class StoredTensor(NamedTuple):
    dtype: DType
    shape: Shape
    terms: int  # of a partial sum; otherwise 1
    pieces: list[StoredPiece]
    name: str  # in the files of its pieces: the entry's key, or for a tied weight the first of its keys


class StoredValue(NamedTuple):
    value: Any
    path: list[str | int]  # the key, before its names were joined


Stored = StoredTensor | StoredValue


class Manifest(NamedTuple):
    files: dict[str, tuple[int, str]]  # size and SHA-256, by name
    entries: dict[str, Stored | list[Stored]]  # a list has one for each rank
    checksum: str


class ForeignManifest(ValueError):
    """A manifest that this release did not write, and so must not replace."""


def shard_name(number: int, rank: int) -> str:
    return f"save-{number:06d}-rank-{rank:05d}.safetensors"


def encoded(files: dict[str, Any], entries: dict[str, Any]) -> list[bytes]:
    body = {"files": files, "entries": entries}
    version = 2 if any("same_as" in entry for entry in entries.values()) else 1  # the oldest that can describe it
    text = json.dumps({"format": FORMAT, "version": version, "sha256": _checksum(body), **body}).encode()
    if len(text) > MAX_BYTES:
        raise ValueError("its manifest would be over 1 GiB; store large JSON values as tensors")
    return [text, b"\n"]


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint in {str(folder)!r}: {NAME} is missing")
    require_inside(path)
    damaged = f"{str(path)!r} is damaged"
    if path.stat().st_size > MAX_BYTES + 1:
        raise ValueError(f"{damaged}: it is over 1 GiB")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{damaged}: it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ForeignManifest(f"{damaged}, or is not the manifest of a Shardwise checkpoint")
    if document.get("version") not in VERSIONS:
        found = f"{str(path)!r} has format version {document.get('version')!r:.20}"
        raise ForeignManifest(f"{found}, but this release reads only up to version {VERSIONS[-1]}; upgrade Shardwise")
    try:
        body = {"files": document["files"], "entries": document["entries"]}
        _require(document["sha256"] == _checksum(body), "its checksum is wrong")
        files = {name: (about["bytes"], about["sha256"]) for name, about in body["files"].items()}
        for name in files:
            _require(bool(SHARD_NAME.fullmatch(name)), f"{name!r} is not the name of a shard in its own folder")
        return Manifest(files, _entries(body["entries"], files), document["sha256"])
    except ValueError as error:
        raise ValueError(f"{damaged}: {error}") from None
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{damaged}: a field is missing or of the wrong type ({error!r:.100})") from None


def require_inside(path: Path) -> None:
    if path.resolve().parent != path.parent.resolve():
        raise ValueError(f"{str(path)!r} is a link that leads out of the checkpoint's folder; copy the file in")


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _entries(entries: dict[str, Any], files: dict[str, Any]) -> dict[str, Stored | list[Stored]]:
    """The keys of a tied weight all get the one entry that is stored."""
    stored = {key: _entry(key, entry, files) for key, entry in entries.items() if "same_as" not in entry}
    sources = {key: entry.get("same_as", key) for key, entry in entries.items()}
    for key in entries.keys() - stored.keys():
        source = stored.get(sources[key], [None])
        are_tensors = all(isinstance(own, StoredTensor) for own in (source if isinstance(source, list) else [source]))
        _require(are_tensors, f"{key!r} is tied to no stored tensor")
    return {key: stored[source] for key, source in sources.items()}


def _entry(key: str, entry: dict[str, Any], files: dict[str, Any]) -> Stored | list[Stored]:
    each = [_stored(key, own) for own in entry.get("by_rank", [entry])]
    used = [piece.file for stored in each if isinstance(stored, StoredTensor) for piece in stored.pieces]
    # With each stored byte used once, a tensor that is covered is no larger than its files.
    _require(len({*used}) == len(used) and {*used} <= files.keys(), f"{key!r} names an unlisted file, or one twice")
    return each if "by_rank" in entry else each[0]


def _stored(key: str, entry: dict[str, Any]) -> Stored:
    if "value" in entry:
        _require(key_of(entry["path"]) == key, f"{key!r} has the wrong path")
        return StoredValue(entry["value"], entry["path"])
    shape = checked_shape(entry["shape"])
    pieces = [
        StoredPiece(
            piece["file"], Box(checked_shape(piece["start"]), checked_shape(piece["shape"]), shape), piece["term"]
        )
        for piece in entry["pieces"]
    ]
    stored = StoredTensor(_DTYPES[entry["dtype"]], shape, entry["terms"], pieces, key)
    _require(_is_covered(stored), f"the shards of {key!r} do not make up its shape, {list(shape)}")
    return stored


def _is_covered(stored: StoredTensor) -> bool:
    """Whether, for each term, the pieces are the cells of a grid over the whole shape."""
    _, shape, terms, pieces, _ = stored
    if type(terms) is not int or terms < 1 or any(type(p.term) is not int or not 0 <= p.term < terms for p in pieces):
        return False
    if not math.prod(shape) or any(not len(p.box.start) == len(p.box.shape) == len(shape) for p in pieces):
        return not math.prod(shape) and not pieces
    cells = terms
    for dim, length in enumerate(shape):
        spans = sorted({(piece.box.start[dim], piece.box.shape[dim]) for piece in pieces})
        if [*(start for start, _ in spans), length] != [*itertools.accumulate((size for _, size in spans), initial=0)]:
            return False
        cells *= len(spans)
    return len({(piece.box, piece.term) for piece in pieces}) == len(pieces) == cells


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
