"""Choosing between the two sets of loops."""

from typing import Any

import numpy as np

from shardwise.kernels import cpu, cuda

BOTH = "cpu cuda"


def on(array: Any) -> Any:
    """The package of loops for the device that holds `array`. The hollow arrays of a plan bring their own."""
    return getattr(array, "loops", cpu) if isinstance(array, np.ndarray) else cuda
