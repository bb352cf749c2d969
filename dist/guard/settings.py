"""The guard's environment variables. They are read once, on import."""

import math
import os

LEVELS = ("off", "on", "full")


def _level() -> str:
    given = os.environ.get("SHARDWISE_CHECK") or "on"
    if given.lower() not in LEVELS:
        raise ValueError(f"SHARDWISE_CHECK must be one of {', '.join(LEVELS)}; got {given!r}")
    return given.lower()


def _timeout(default: str) -> float:
    given = os.environ.get("SHARDWISE_TIMEOUT") or default
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"SHARDWISE_TIMEOUT must be a number of seconds, or 0 for none; got {given!r}")
    return seconds or math.inf


LEVEL, TIMEOUT_SECONDS = _level(), _timeout("1800")
START_TIMEOUT_SECONDS = _timeout("300")  # thousands of ranks may need minutes to import from a shared file system
NOTICE_SECONDS = 10
ENABLED, FULL = LEVEL != "off", LEVEL == "full"
