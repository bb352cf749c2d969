"""Writing files that are whole on disk before anything refers to them."""

import hashlib
import json
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise.core.dtypes import ALL_DTYPES, BFLOAT16, FLOAT16, DType
from shardwise.dist.layout import Array, Shape

SAFETENSORS_NAMES: dict[DType, str] = {
    dtype: {"b": "BOOL"}.get(dtype.kind, f"{dtype.kind.upper()}{8 * dtype.itemsize}")
    for dtype in (*ALL_DTYPES, FLOAT16)
} | {BFLOAT16: "BF16"}


class Block(NamedTuple):
    shape: Shape
    dtype: DType
    values: Callable[[], Array]


def safetensors_bytes(blocks: Mapping[str, Block]) -> Iterator[Any]:
    """A safetensors file in parts. Unlike the library's writers, this needs only one block in memory at a time."""
    names, header, end = sorted(blocks, key=lambda name: -blocks[name].dtype.itemsize), {}, 0  # so that all are aligned
    for name in names:
        shape, dtype, _ = blocks[name]
        span = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": SAFETENSORS_NAMES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield np.ascontiguousarray(blocks[name].values()).reshape(-1).view(np.uint8).data


def write_durably(path: Path, parts: Iterable[Any]) -> dict[str, Any]:
    """Write a new file. Returns its size and checksum."""
    digest = hashlib.sha256()
    try:
        with path.open("xb") as file:
            for part in parts:
                file.write(part)
                digest.update(part)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        sync_folder(path.parent)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {str(path)!r}: {error.strerror}") from None
    return {"bytes": size, "sha256": digest.hexdigest()}


def replace_atomically(path: Path, parts: Iterable[Any]) -> None:
    """Whenever this is cut short, `path` is either as it was or complete."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.draft")
    try:
        write_durably(draft, parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """A file's name is durable only once its folder has been flushed too."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
