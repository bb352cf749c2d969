"""Whether ops are being recorded for backward. Each thread has its own mode."""

from contextvars import ContextVar

from shardwise.dist.runtime.context import setting

recording = ContextVar("recording", default=True)
in_backward = ContextVar("in_backward", default=False)


def no_grad() -> setting:
    """Run a block, or a decorated function, without recording it for backward."""
    return setting(recording, False)


def is_grad_enabled() -> bool:
    """Whether ops are being recorded. In a gradient function: whether its result may be differentiated again."""
    return recording.get()
