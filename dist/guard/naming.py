"""Numbers for names."""

import hashlib
from functools import lru_cache


@lru_cache(maxsize=4096)
def of_name(name: str) -> int:
    """64 bits that, unlike `hash`, are the same in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")
