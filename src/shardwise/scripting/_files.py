"""The files that a script is told to read and write."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from shardwise._training.checkpoint.files import replace_atomically
from shardwise.dist.runtime.world import get_rank
from shardwise.scripting._console import fail

StrPath = str | os.PathLike[str]


def read_text(path: StrPath) -> str:
    """The text of a UTF-8 file, which every rank reads. A byte order mark is dropped, and lines end in newlines."""
    with reading(path) as file:
        try:
            return file.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            fail(f"{str(path)!r} is not UTF-8 in line {line}; save it as that")


@contextmanager
def reading(path: StrPath) -> Iterator[Path]:
    """A block that reads a file on every rank, and fails if it cannot."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe would give each rank a different part
        fail(f"{str(path)!r} is not a regular file")
    try:
        yield Path(path)
    except OSError as error:
        fail(f"cannot read {str(path)!r}: {error.strerror}")


def check_output(
    flag: str, path: StrPath | None, *, keep: Iterable[StrPath | None] = (), suffixes: Collection[str] = ()
) -> None:
    """Fail now, and not after the training, if a result could not be written to `path`. No file is changed.

    Args:
        flag: The flag that gave the path, for the message.
        path: The file to be written. With None there is nothing to check.
        keep: The script's other files, which it must not overwrite under any name. A None among them is skipped.
        suffixes: If given, the name must end in one of these, such as `".png"`, in either case.
    """
    if path is None:
        return
    if suffixes and Path(path).suffix.lower() not in [suffix.lower() for suffix in suffixes]:
        fail(f"{flag} {str(path)!r} must end in one of {', '.join(suffixes)}")
    for other in keep:
        if other is not None and _is_same_file(path, other):
            fail(f"{flag} would overwrite {str(other)!r}, which the script also uses; name another file")
    if os.fspath(path).endswith(os.sep) or not _is_writable(Path(path)):
        fail(f"{flag}: cannot write {str(path)!r}; name a file in a folder that exists and that you may write to")


def can_make_folder(path: StrPath) -> bool:
    """Whether it is a folder that may be written to, or could be made with its parents."""
    nearest = next(place for place in (Path(path), *Path(path).parents) if os.path.lexists(place))
    return bool(os.fspath(path)) and nearest.is_dir() and os.access(nearest, os.W_OK)


def as_json(value: Any) -> Any:
    """The `default` of `json.dumps`, for the values that scripts commonly hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON; convert it, as with item() or str()")


def _is_same_file(path: StrPath, other: StrPath) -> bool:
    try:
        return os.path.samefile(path, other)
    except OSError:  # one of them is yet to be written
        return os.path.realpath(path) == os.path.realpath(other)


def _is_writable(path: Path) -> bool:
    try:
        path.stat()
    except FileNotFoundError:
        return os.access(os.path.dirname(os.path.realpath(path)), os.W_OK)
    except OSError:
        return False
    return not path.is_dir() and os.access(path, os.W_OK)


class JsonLog:
    """A file with one JSON object a line, which rank 0 writes. Use it in a `with` block.

    Args:
        path: The file. With None, nothing is written.
        steps_done: When a run resumes, its number of steps so far. The file keeps all lines up to the last one whose
            `"step"` is at most that, and loses those that an earlier job wrote after its last checkpoint.
    """

    def __init__(self, path: StrPath | None, steps_done: int = 0) -> None:
        target = os.devnull if path is None or get_rank() != 0 else path
        try:
            if path is not None:
                open(path, "a").close()  # on every rank, so that all of them find out
            if steps_done and os.path.isfile(target):
                _rewind(Path(target).resolve(), steps_done)
            self._file = open(target, "a" if steps_done else "w", buffering=1, encoding="utf-8")  # noqa: SIM115
        except OSError as error:
            fail(f"cannot write {str(path)!r}: {error.strerror}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def write(self, **values: Any) -> None:
        """Add a line, as in `log.write(step=step, loss=loss.item())`. It is in the file when this returns."""
        self._file.write(json.dumps(values, default=as_json) + "\n")


def _rewind(log: Path, steps_done: int) -> None:
    """Lines that are no JSON object, such as one that was cut short, go too."""
    kept, stepless = [], []
    for line in log.read_text("utf-8-sig", "replace").split("\n"):
        with suppress(AttributeError, RecursionError, TypeError, ValueError):
            if (step := json.loads(line).get("step")) is None:
                stepless.append(line)
            elif step <= steps_done:
                kept += [*stepless, line]
                stepless = []
    replace_atomically(log, [f"{line}\n".encode() for line in kept])
