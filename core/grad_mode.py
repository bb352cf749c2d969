"""Whether ops are being recorded for backward. Each thread has its own mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

recording = ContextVar("recording", default=True)
in_backward = ContextVar("in_backward", default=False)


@contextmanager
def setting(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """Run a block, or a decorated function, without recording it for backward."""
    with setting(recording, False):
        yield
