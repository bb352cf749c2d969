"""The types of the commands' flags."""

import argparse
import contextlib
import math
import os
from pathlib import Path

from shardwise._planner.plan import parse_size

_MOST_RANKS = 2**16


def ranks(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= _MOST_RANKS):
        raise argparse.ArgumentTypeError(f"it must be from 1 to {_MOST_RANKS}, got {text!r}")
    return int(text)


def path(text: str) -> Path:
    """A shell leaves the ~ in `--output=~/tuned` as it is."""
    return Path(os.path.expanduser(text))


def script(text: str) -> str:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return text


def whole(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"it must be a whole number that is not negative, got {text!r}")
    return int(text)


def count(text: str) -> int:
    if not whole(text):
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"it must be a number that is not negative, got {text!r}")


def positive(text: str) -> float:
    if not amount(text):
        raise argparse.ArgumentTypeError("it must be above 0")
    return float(text)


def share(text: str) -> float:
    if amount(text) >= 1:
        raise argparse.ArgumentTypeError(f"it must be below 1, such as 0.1 for a tenth; got {text!r}")
    return float(text)


def nbytes(text: str) -> float:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def bandwidth(text: str) -> tuple[str, float]:
    axis, _, rate = text.rpartition("=")
    return axis, positive(rate)
