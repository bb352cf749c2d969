"""Reading any block of a stored tensor, from a checkpoint's folder or from a plain safetensors file."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.files import SAFETENSORS_NAMES
from shardwise._training.checkpoint.manifest import Stored, StoredPiece, StoredTensor
from shardwise.core.tensor.dtypes import arithmetic_dtype
from shardwise.dist.layout.tiling import Array, Box

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_NAMES.items()}
_ATTEMPTS = 50

Result = TypeVar("Result")


class Replaced(OSError):
    """A save by another job took effect while the checkpoint was being read, and has deleted its files."""


def until_unreplaced(read: Callable[[], Result]) -> Result:
    """What `read` returns, once it gets through a checkpoint before another job replaces that."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(Replaced):
            return read()
    return read()


class Reader(ExitStack):
    """A context manager, which closes the files."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._is_folder = not path.is_file()
        self._open_files: dict[str, Any] = {}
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

    def block(self, stored: StoredTensor, box: Box, term: int = 0, terms: int = 1) -> Array:
        """Of term `term` of `terms`, among which the stored terms are dealt out in turn."""
        adds = stored.terms > terms
        block = np.zeros(box.shape, arithmetic_dtype(stored.dtype) if adds else stored.dtype)
        for piece in stored.pieces:
            overlap = box.overlap(piece.box)
            if piece.term % terms == term and all(overlap.shape):
                file = self._file(piece.file)
                values = (
                    file.get_tensor(stored.name)
                    if overlap == piece.box
                    else file.get_slice(stored.name)[overlap.within(piece.box)[:-1]]
                )
                block[overlap.within(box)] = block[overlap.within(box)] + values if adds else values
        return block.astype(stored.dtype, copy=False)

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
        for key, (dtype, lengths) in self._forms(name).items():
            shape = tuple(lengths)
            if dtype in _DTYPES:
                whole = StoredPiece(name, Box((0,) * len(shape), shape, shape), 0)
                self.entries[key] = StoredTensor(_DTYPES[dtype], shape, 1, [whole], key)
            else:
                self.unreadable[key] = dtype

    def _forms(self, name: str) -> dict[str, tuple[str, list[int]]]:
        file = self._file(name)
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118  (it is no dict)
        return {key: (part.get_dtype(), part.get_shape()) for key, part in parts.items()}

    def _file(self, name: str) -> Any:
        if name not in self._open_files:
            path = self._folder / name
            try:
                self._open_files[name] = self.enter_context(safe_open(path, "numpy"))
            except SafetensorError as error:
                raise ValueError(f"{str(path)!r} is damaged, or is no safetensors file ({error})") from None
        return self._open_files[name]


def _sampled_checksum(path: Path) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for place in range(1, 17):
            file.seek(max(size * place // 16 - 4096, 0))
            digest.update(file.read(4096))
    return digest.hexdigest()
