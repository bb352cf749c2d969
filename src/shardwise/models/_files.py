"""Reading blocks of the tensors in safetensors files.

The library maps a file, and the pages that it has touched count as the process's memory for as long as the file is
open. So here it only checks the header, and blocks are read straight into their arrays.
"""

import json
import math
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from shardwise._training.checkpoint.files import SAFETENSORS_NAMES
from shardwise.core.tensor.dtypes import DType, is_float
from shardwise.dist.layout.tiling import Array, Shape
from shardwise.models._hub import INDEX, WEIGHTS, no_weights, shard_names

_FLOATS = {name: dtype for dtype, name in SAFETENSORS_NAMES.items() if is_float(dtype)}
_SCRATCH_BYTES = 2**22


class File:
    """It stays open while a tensor may still be read, so that replacing or deleting it does no harm."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._present_stamp()
        try:
            with safe_open(path, "numpy"):
                pass
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{str(path)!r} is damaged, or is no safetensors file ({error})") from None

    def tensors(self) -> dict[str, "FileTensor"]:
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        header = json.loads(os.pread(self._descriptor, length, 8))
        header.pop("__metadata__", None)
        return {
            name: FileTensor(self, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
            for name, entry in header.items()
        }

    def read_into(self, array: Array, offset: int) -> None:
        rest = array.reshape(-1).view(np.uint8).data
        while rest and (count := os.preadv(self._descriptor, [rest], offset)):
            rest, offset = rest[count:], offset + count
        if rest or self._present_stamp() != self._stamp:
            raise OSError(f"{str(self.path)!r} was overwritten before its weights were read; open the model again")

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class FileTensor(NamedTuple):
    file: File
    offset: int
    shape: Shape
    dtype_name: str

    @property
    def is_float(self) -> bool:
        """Whether it is a float of 16 bits or more."""
        return self.dtype_name in _FLOATS

    @property
    def dtype(self) -> DType:
        return _FLOATS[self.dtype_name]

    def read(self) -> Array:
        whole = np.empty(self.shape, self.dtype)
        self.file.read_into(whole, self.offset)
        return whole

    def read_into(self, block: Array, start: Shape) -> None:
        """Fill a C-contiguous array of any float dtype with the block of this tensor that begins at `start`."""
        row_shape = self.shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        first = self.offset + start[0] * row_bytes
        if block.shape[1:] == row_shape and block.dtype == self.dtype:
            self.file.read_into(block, first)
        elif block.ndim > 2:
            for index, matrix in enumerate(block):
                self._replace(offset=first + index * row_bytes, shape=row_shape).read_into(matrix, start[1:])
        elif block.size:
            step = max(_SCRATCH_BYTES // row_bytes, 1)
            columns = [slice(begin, begin + length) for begin, length in zip(start[1:], block.shape[1:], strict=True)]
            for index in range(0, len(block), step):
                part = block[index : index + step]
                rows = self._replace(offset=first + index * row_bytes, shape=(len(part), *row_shape)).read()
                part[...] = rows[(slice(None), *columns)]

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


def model_tensors(folder: Path) -> dict[str, FileTensor]:
    """The tensors of a model's one file, or else of the files that its index lists."""
    if (folder / WEIGHTS).is_file():
        return File(folder / WEIGHTS).tensors()
    if not (folder / INDEX).is_file():
        raise no_weights(folder)
    found: dict[str, FileTensor] = {}
    for name in shard_names(folder / INDEX):
        tensors = File(folder / name).tensors()
        if twice := tensors.keys() & found.keys():
            raise ValueError(f"{min(twice)} is in both {found[min(twice)].file.path.name} and {name}")
        found |= tensors
    return found
