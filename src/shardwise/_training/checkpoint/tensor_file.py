"""Reading blocks of the tensors in a safetensors file.

The library maps a file, and the pages that it has touched count as the process's memory for as long as the file is
open. So here it only checks the header, and blocks are read straight into their arrays.
"""

import json
import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from shardwise._training.checkpoint.files import SAFETENSORS_NAMES
from shardwise.core.tensor.dtypes import DType, is_float
from shardwise.dist.layout.tiling import Array, Shape

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_NAMES.items()}
_SCRATCH_BYTES = 2**22
_LONG_ROW_BYTES = 2**16  # from here on, a read for each row costs less than reading the columns that are not wanted


class File:
    """It stays open while a tensor may still be read, so that replacing or deleting it does no harm.

    Unless `stays_open`, it is opened for each read, since a process may have only so many files open.
    """

    def __init__(self, path: Path, stays_open: bool = True) -> None:
        self.path, self._absolute = path, path.absolute()
        self._descriptor = os.open(path, os.O_RDONLY) if stays_open else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)
        with self._opened() as descriptor:
            self._stamp = _stamp_of(descriptor)
        try:
            with safe_open(path, "numpy"):
                pass
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{str(path)!r} is damaged, or is no safetensors file ({error})") from None

    def tensors(self) -> dict[str, "FileTensor"]:
        with self._opened() as descriptor:
            length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
            header = json.loads(os.pread(descriptor, length, 8))
        header.pop("__metadata__", None)
        return {
            name: FileTensor(self, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
            for name, entry in header.items()
        }

    def read_into(self, array: Array, offset: int) -> None:
        rest = array.reshape(-1).view(np.uint8).data
        with self._opened() as descriptor:
            while rest and (count := os.preadv(descriptor, [rest], offset)):
                rest, offset = rest[count:], offset + count
            if rest or _stamp_of(descriptor) != self._stamp:
                raise OSError(f"{str(self.path)!r} was overwritten before its weights were read; load them again")

    @contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
        else:
            with self._absolute.open("rb", buffering=0) as file:
                yield file.fileno()


class FileTensor(NamedTuple):
    file: File
    offset: int
    shape: Shape
    dtype_name: str

    @property
    def is_readable(self) -> bool:
        """Whether Shardwise has its dtype."""
        return self.dtype_name in _DTYPES

    @property
    def is_float(self) -> bool:
        """Whether it is a float of 16 bits or more."""
        return self.is_readable and is_float(self.dtype)

    @property
    def dtype(self) -> DType:
        return _DTYPES[self.dtype_name]

    def read(self) -> Array:
        whole = np.empty(self.shape, self.dtype)
        self.file.read_into(whole, self.offset)
        return whole

    def read_into(self, block: Array, start: Shape) -> None:
        """Fill an array of any dtype and strides with the block of this tensor that begins at `start`."""
        if not self.shape:
            block[...] = self.read()
            return
        row_shape = self.shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        first = self.offset + start[0] * row_bytes
        if block.shape[1:] == row_shape and block.dtype == self.dtype and block.flags.c_contiguous:
            self.file.read_into(block, first)
        elif row_shape and row_bytes >= _LONG_ROW_BYTES:
            for index, row in enumerate(block):
                self._replace(offset=first + index * row_bytes, shape=row_shape).read_into(row, start[1:])
        elif block.size:
            step = _SCRATCH_BYTES // row_bytes
            columns = [slice(begin, begin + length) for begin, length in zip(start[1:], block.shape[1:], strict=True)]
            for index in range(0, len(block), step):
                part = block[index : index + step]
                rows = self._replace(offset=first + index * row_bytes, shape=(len(part), *row_shape))
                part[...] = rows.read()[(slice(None), *columns)]

    def equals(self, other: "FileTensor") -> bool:
        if self.shape != other.shape or not (self.is_float and other.is_float):
            return False
        size, step = math.prod(self.shape), _SCRATCH_BYTES // 4
        for begin in range(0, size, step):
            parts = np.empty((2, min(step, size - begin)), np.float32)
            for tensor, part in zip((self, other), parts, strict=True):
                tensor._replace(shape=(size,)).read_into(part, (begin,))
            if not np.array_equal(*parts):
                return False
        return True


def _stamp_of(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
