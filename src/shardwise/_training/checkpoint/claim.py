"""Keeping the saves of several jobs to one folder apart.

A save claims the next number by creating `save-<number>.draft`, and takes effect by renaming that to the manifest. It
first deletes every earlier draft. So no earlier save can take effect any more, and those of their files that the
manifest does not list are safe to delete. This needs no lock, and a killed job leaves nothing that blocks the next.
Where the file system has locks, a live save holds one on its draft, and the newcomer gives way instead.
"""

import errno
import fcntl
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.files import sync_folder, write_to

_DRAFT_NAME = re.compile(r"save-(\d{1,18})\.draft")


class Claim:
    """Rank 0's hold on a folder, from its making until `release`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_committed = folder, False
        found = self._numbered()
        if any(_is_locked(folder / name) for name in found if _DRAFT_NAME.fullmatch(name)):
            raise _busy()
        self.number = max(found.values(), default=0) + 1
        self._draft = folder / f"save-{self.number:06d}.draft"
        try:
            self._file = self._draft.open("xb")
        except FileExistsError:
            raise _busy() from None
        with suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def clear(self) -> None:
        """Cancel all earlier saves, and delete what they have left, which might otherwise fill the disk."""
        others = {name: number for name, number in self._numbered().items() if name != self._draft.name}
        if max(others.values(), default=0) >= self.number:
            self._draft.unlink(missing_ok=True)
            raise _busy()
        try:
            self._remove_unlisted([*others])
        except manifest.ForeignManifest as error:
            raise ValueError(f"{error}. It is not overwritten; remove it, or choose another folder") from None
        except ValueError:
            pass  # a damaged checkpoint may be replaced, and until then its files stay

    def require_held(self) -> None:
        if not self._is_held():
            raise _busy()

    def commit(self, text: Iterable[Any]) -> None:
        """Make this the manifest, which is the moment at which the save takes effect."""
        try:
            write_to(self._file, text)
            self.require_held()
            self._draft.replace(self._folder / manifest.NAME)
        except OSError:
            self.require_held()
            raise
        self._has_committed = True
        sync_folder(self._folder)

    def release(self) -> None:
        """Of this save and those before it, only what the manifest lists stays. Failing at that loses nothing."""
        with suppress(OSError, ValueError):
            found = self._numbered()
            # Otherwise this save was cancelled by one that is gone, and its number may be another's by now.
            if self._has_committed or self._is_held() or max(found.values(), default=0) > self.number:
                self._remove_unlisted([name for name, number in found.items() if number <= self.number])
        with suppress(OSError), self._file:
            if self._is_held():
                self._draft.unlink()

    def _is_held(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._draft.stat())
        except OSError:
            return False

    def _numbered(self) -> dict[str, int]:
        kinds = manifest.SHARD_NAME, manifest.RECEIPT_NAME, _DRAFT_NAME
        matches = (kind.fullmatch(name) for name in os.listdir(self._folder) for kind in kinds)
        return {match[0]: int(match[1]) for match in matches if match}

    def _remove_unlisted(self, names: list[str]) -> None:
        """The drafts go before the manifest is read, so that none of the files can come to be listed afterwards."""
        self._remove(name for name in names if _DRAFT_NAME.fullmatch(name) and name != self._draft.name)
        listed = manifest.read(self._folder).files if os.path.lexists(self._folder / manifest.NAME) else {}
        self._remove(name for name in names if not _DRAFT_NAME.fullmatch(name) and name not in listed)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)


def _is_locked(draft: Path) -> bool:
    try:
        with draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # any other means that it is gone, or that there are no locks
    return False


def _busy() -> OSError:
    return OSError(
        errno.EBUSY, "another job is saving to this folder, so this save was not made; give each job its own folder"
    )
