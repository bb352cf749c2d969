"""Random numbers as a pure function of (seed, stream, index): Philox4x32-10, of Salmon et al., SC 2011."""

import math
from typing import Any

import numpy as np

from shardwise.kernels.runtime.jit import inlined

u64 = np.uint64
_LOW, _HALF = u64(0xFFFFFFFF), u64(32)


@inlined
def philox(seed: Any, stream: Any, index: Any) -> tuple[Any, Any]:
    """128 random bits, as two words. The key is `seed`, and the counter is `index` and then `stream`."""
    a, b, c, d = index & _LOW, index >> _HALF, stream & _LOW, stream >> _HALF
    key_low, key_high = seed & _LOW, seed >> _HALF
    for _ in range(10):
        first, second = u64(0xD2511F53) * a, u64(0xCD9E8D57) * c
        a, b, c, d = (second >> _HALF) ^ b ^ key_low, second & _LOW, (first >> _HALF) ^ d ^ key_high, first & _LOW
        key_low, key_high = (key_low + u64(0x9E3779B9)) & _LOW, (key_high + u64(0xBB67AE85)) & _LOW
    return a | (b << _HALF), c | (d << _HALF)


@inlined
def fraction(word: Any, digits: int, real: Any) -> Any:
    return real(word >> u64(64 - digits)) / real(1 << digits)


@inlined
def uniform(seed: Any, stream: Any, index: Any, digits: int, real: Any) -> Any:
    """In [0, 1), with as many binary digits as the result's dtype holds, so that it cannot round up to 1."""
    return fraction(philox(seed, stream, index)[0], digits, real)


@inlined
def normal(seed: Any, stream: Any, index: Any, digits: int, real: Any) -> Any:
    """Standard normal, by the Box-Muller transform. It is worked out in float64, so that all devices round alike."""
    radius, angle = philox(seed, stream, index)
    length = math.sqrt(-2 * math.log(1 - fraction(radius, 53, np.float64)))
    return real(length * math.cos(2 * math.pi * fraction(angle, 53, np.float64)))
