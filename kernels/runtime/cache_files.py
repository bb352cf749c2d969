"""The files of the kernel cache: one for each compiled kernel, named after what it was compiled for.

Numba would keep an index to numbered files, which leads to another kernel's code if two ranks save at once, or if the
disk fills up between the two writes. And it would run whatever machine code a damaged file holds.
"""

import pickle
import uuid
from pathlib import Path
from typing import Any

import numba
from numba.core.serialize import dumps
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_CHECKSUM_BYTES = 16


class CacheFiles:
    """Those of one function. It takes the place of numba's `IndexDataCacheFile`."""

    def __init__(self, folder: Path, name: str, source_stamp: Any) -> None:
        self._folder, self._name, self._source_stamp = folder, name, source_stamp

    def load(self, key: Any) -> Any:
        """None if the file is missing, damaged or stale."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != xxh3_128_digest(content):
            return None
        source_stamp, stored_key, kernel = pickle.loads(content)
        return kernel if (source_stamp, stored_key) == (self._source_stamp, key) else None

    def save(self, key: Any, kernel: Any) -> None:
        content, draft = dumps((self._source_stamp, key, kernel)), self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(xxh3_128_digest(content) + content)
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._name}.{xxh3_128_hexdigest(repr((numba.__version__, key)).encode())}.nbc"
