"""Reading any block of a stored tensor, from a checkpoint's folder or from a plain safetensors file."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.files import SAFETENSORS_NAMES
from shardwise._training.checkpoint.manifest import Stored, StoredPiece, StoredTensor
from shardwise._training.checkpoint.tensor_file import File, FileTensor
from shardwise.core.tensor.dtypes import arithmetic_dtype
from shardwise.dist.layout.tiling import Array, Box

_ATTEMPTS = 50
_MOST_OPEN_FILES = 128
_TILE_ELEMENTS = 2**17

Result = TypeVar("Result")


class Replaced(OSError):
    """A save by another job took effect while the checkpoint was being read, and has deleted its files."""


def until_unreplaced(read: Callable[[], Result]) -> Result:
    """What `read` returns, once it gets through a checkpoint before another job replaces that."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(Replaced):
            return read()
    return read()


def tiles(box: Box) -> Iterator[Box]:
    """`box` in parts that are small enough to be held several times over."""
    if math.prod(box.shape) <= _TILE_ELEMENTS:
        yield box
        return
    dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
    half = box.shape[dim] // 2
    for skipped, length in ((0, half), (half, box.shape[dim] - half)):
        start, shape = [*box.start], [*box.shape]
        start[dim], shape[dim] = start[dim] + skipped, length
        yield from tiles(Box(tuple(start), tuple(shape), box.global_shape))


class Reader:
    """Its files stay open for as long as it lives, so that another job's save cannot take them away."""

    def __init__(self, path: Path) -> None:
        self._is_folder = not path.is_file()
        self._files: dict[str, dict[str, FileTensor]] = {}
        self._sums: dict[str, tuple[int, str]] = {}
        self.entries: dict[str, Stored | list[Stored]]
        self.unreadable: dict[str, str] = {}  # the dtypes that Shardwise lacks, by key
        if path.name == manifest.NAME and path.is_file():
            raise ValueError(f"this is a checkpoint's manifest; pass its folder, {str(path.parent)!r}")
        if not path.exists():
            raise FileNotFoundError(f"there is no checkpoint or file {str(path)!r}")
        if not self._is_folder:
            self._folder, self.entries, self.identity = path.parent, {}, _sampled_checksum(path)
            self._list(path.name)
        else:
            self._folder, (self._sums, self.entries, self.identity) = path, manifest.read(path)

    @contextmanager
    def unless_replaced(self) -> Iterator[None]:
        """An error in this block counts only if the manifest is still the one that was read."""
        try:
            yield
        except (OSError, ValueError):
            if self._is_folder and manifest.read(self._folder).checksum != self.identity:
                raise Replaced("another job keeps replacing this checkpoint; stop that job, or load a copy") from None
            raise

    def verify(self, keys: Iterable[str], share: slice = slice(None)) -> None:
        """Check the files that hold these keys against the manifest; or only a `share` of them."""
        contents: dict[str, dict[str, Any]] = {}
        for key in keys:
            entry = self.entries[key]
            for stored in entry if isinstance(entry, list) else [entry]:
                if isinstance(stored, StoredTensor):
                    for piece in stored.pieces:
                        form = SAFETENSORS_NAMES[stored.dtype], list(piece.box.shape)
                        contents.setdefault(piece.file, {})[stored.name] = form
        for name in sorted(contents.keys() & self._sums.keys())[share]:
            self._verify(name, contents[name])

    def open_files(self, stored: StoredTensor, box: Box) -> None:
        """Open the files that hold any of `box` now, rather than when it is read."""
        for piece in stored.pieces:
            if all(box.overlap(piece.box).shape):
                self._tensors_in(piece.file)

    def block(self, stored: StoredTensor, box: Box) -> Array:
        block = np.empty(box.shape, stored.dtype)
        self.read_into(block, stored, box)
        return block

    def read_into(self, block: Array, stored: StoredTensor, box: Box, term: int = 0, terms: int = 1) -> None:
        """Fill `block` with `box` of term `term` of `terms`, among which the stored terms are dealt out in turn."""
        dealt = range(term, stored.terms, terms)
        if len(dealt) == 1:
            self._read_term(block, stored, box, term)
            return
        for tile in tiles(box):
            total, values = np.zeros(tile.shape, arithmetic_dtype(stored.dtype)), np.empty(tile.shape, stored.dtype)
            for index in dealt:
                self._read_term(values, stored, tile, index)
                total += values
            block[tile.within(box)] = total.astype(stored.dtype, copy=False)

    def _read_term(self, block: Array, stored: StoredTensor, box: Box, term: int) -> None:
        for piece in stored.pieces:
            if piece.term == term and all((overlap := box.overlap(piece.box)).shape):
                start = tuple(own - base for own, base in zip(overlap.start, piece.box.start, strict=True))
                self._tensors_in(piece.file)[stored.name].read_into(block[overlap.within(box)], start)

    def _verify(self, name: str, contents: Mapping[str, Any]) -> None:
        path, (size, checksum) = self._folder / name, self._sums[name]
        if not path.is_file():
            raise FileNotFoundError(f"{str(path)!r} is missing; restore it, or load another checkpoint")
        manifest.require_inside(path)
        with path.open("rb") as file:
            if path.stat().st_size != size or hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                raise ValueError(
                    f"{str(path)!r} is damaged, or stale from another save: its size or checksum is not the "
                    f"manifest's; restore it, or load another checkpoint"
                )
        forms = self._forms(name)
        for key, form in contents.items():
            if forms.get(key) != form:
                raise ValueError(f"{str(path)!r} holds {forms.get(key)} for {key!r}, but the manifest says {form}")

    def _list(self, name: str) -> None:
        for key, tensor in self._tensors_in(name).items():
            if tensor.is_readable:
                whole = StoredPiece(name, Box.whole(tensor.shape), 0)
                self.entries[key] = StoredTensor(tensor.dtype, tensor.shape, 1, [whole], key)
            else:
                self.unreadable[key] = tensor.dtype_name

    def _forms(self, name: str) -> dict[str, tuple[str, list[int]]]:
        return {key: (tensor.dtype_name, [*tensor.shape]) for key, tensor in self._tensors_in(name).items()}

    def _tensors_in(self, name: str) -> dict[str, FileTensor]:
        if name not in self._files:
            self._files[name] = File(self._folder / name, stays_open=len(self._files) < _MOST_OPEN_FILES).tensors()
        return self._files[name]


def _sampled_checksum(path: Path) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for place in range(1, 17):
            file.seek(max(size * place // 16 - 4096, 0))
            digest.update(file.read(4096))
    return digest.hexdigest()
