"""Writing files that are whole on disk before anything refers to them."""

import errno
import hashlib
import json
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardwise.core.tensor.dtypes import ALL_DTYPES, BFLOAT16, FLOAT16, DType
from shardwise.dist.layout.tiling import Array, Shape

SAFETENSORS_NAMES: dict[DType, str] = {
    dtype: {"b": "BOOL"}.get(dtype.kind, f"{dtype.kind.upper()}{8 * dtype.itemsize}")
    for dtype in (*ALL_DTYPES, FLOAT16)
} | {BFLOAT16: "BF16"}


class Block(NamedTuple):
    shape: Shape
    dtype: DType
    values: Callable[[], Array]


def safetensors_bytes(blocks: Mapping[str, Block], metadata: Mapping[str, str] | None = None) -> Iterator[Any]:
    """A safetensors file in parts. Unlike the library's writers, this needs only one block in memory at a time."""
    names, end = sorted(blocks, key=lambda name: -blocks[name].dtype.itemsize), 0  # so that all are aligned
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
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
    with _writing(path):
        with path.open("xb") as file:
            about = write_to(file, parts)
        sync_folder(path.parent)
    return about


def write_to(file: BinaryIO, parts: Iterable[Any]) -> dict[str, Any]:
    """Write to a new file that is open already, and flush it to the disk. Returns its size and checksum."""
    digest = hashlib.sha256()
    with _writing(file.name):
        for part in parts:
            file.write(part)
            digest.update(part)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": file.tell(), "sha256": digest.hexdigest()}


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
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF, errno.ENOTSUP):  # how file systems say that they cannot
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write {str(path)!r}: {os.strerror(error.errno or errno.EIO)}") from None
