"""The guard's interface, and the state that it keeps for one rank."""

from shardwise.dist.guard.checksums import ChecksumLog


class Guard:
    def __init__(self) -> None:
        self.checksums = ChecksumLog()
