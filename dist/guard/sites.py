"""The line of the user's code on whose behalf Shardwise is working."""

import itertools
import sys
import traceback
from contextvars import ContextVar
from types import CodeType, TracebackType
from typing import Any

Site = tuple[CodeType, int]  # a function and an offset into its bytecode, which is cheaper to note than a line

# During backward, something whose `site` is that of the forward op being differentiated, or None.
backward_pass: ContextVar[Any] = ContextVar("backward_pass", default=None)


class _OwnModules(dict[Any, bool]):
    def __missing__(self, name: Any) -> bool:
        self[name] = str(name).partition(".")[0] in ("shardwise", "contextlib")
        return self[name]


is_own_module = _OwnModules()


def user_line(raised: TracebackType | None = None) -> str:
    """The "file:line" of the innermost caller outside Shardwise, or of that in an exception's traceback."""
    site: Site | None = getattr(backward_pass.get(), "site", None)
    if site is not None and raised is None:
        code, offset = site
        return f"{code.co_filename}:{next(line for start, end, line in code.co_lines() if start <= offset < end)}"
    # Without this very frame, which would then hold itself, and keep every caller's tensors until a collection.
    frames = itertools.chain(reversed(list(traceback.walk_tb(raised))), traceback.walk_stack(sys._getframe(1)))
    outside = (pair for pair in frames if not is_own_module[pair[0].f_globals.get("__name__")])
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in outside), "")
