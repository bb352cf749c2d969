"""Work that any rank may fail at alone, after which all ranks go on, or all raise."""

import os
from collections.abc import Callable
from typing import Any

from shardwise._training.checkpoint.reader import Replaced
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.dist.guard.report import format_ranks

_KINDS = (Replaced, FileNotFoundError, OSError, KeyError, TypeError, ValueError, MemoryError, Exception)


class Phases:
    def __init__(self, call: str, path: Any, options: str = "") -> None:
        self._call = call
        self._shown = f"{call}({os.fspath(path) if isinstance(path, os.PathLike) else path!r}{options})"

    def run(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` returns on each rank, which must be JSON. Communicates."""
        result = failure = cause = None
        try:
            result = work()
        except Exception as error:
            number = getattr(error, "errno", None)
            reason = error.args[0] if isinstance(error, KeyError) else _reason(error)
            failure, cause = [[isinstance(error, kind) for kind in _KINDS].index(True), number, str(reason)], error
        results, failures = zip(*all_gather_json([result, failure], f"in {self._call}"), strict=True)
        # Another job's save explains whatever else went wrong.
        if first := min(filter(None, failures), key=lambda found: _KINDS[found[0]] is not Replaced, default=None):
            ranks = [rank for rank, found in enumerate(failures) if found == first]
            kind, number, reason = first
            message = f"{self._shown}: {f'on {format_ranks(ranks)}, ' * (len(ranks) < len(failures))}{reason}"
            if _KINDS[kind] is Exception:
                raise RuntimeError(message) from cause
            raise OSError(number, message) if number else _KINDS[kind](message)
        return list(results)


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename!r}" if error.filename else "")
    return str(error) or type(error).__name__
