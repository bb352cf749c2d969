"""The guard's interface, and the state that it keeps for one rank."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext

from shardwise.dist.guard.checksums import ChecksumLog
from shardwise.dist.guard.handshake import Handshake
from shardwise.dist.layout.mesh import Group, ProcessMesh


class Guard:
    """This base compares nothing, which suits a lone process and simulated ranks. `Watchdog` guards real ones."""

    def __init__(self) -> None:
        self.checksums = ChecksumLog()
        self.leaf_counts: Counter[ProcessMesh] = Counter()  # how many tensors this rank has placed on each mesh
        self.agreed_at = 0.0  # by `time.perf_counter`, when the latest handshake that had to wait ended
        self.same_plugins: set[Group] = set()  # the groups that are known to have the same plugins

    def lock(self, group: Group) -> AbstractContextManager[None]:
        """Keep other threads from communicating. A collective holds this from its handshake to its end."""
        return nullcontext()

    def shake_hands(self, handshake: Handshake, with_data: bool = False, timed: bool = False) -> int:
        """Wait until the group's ranks are known to be in the same collective, and return its tensor's lineage.

        `with_data` lets it return at once, and leave the wait to the next call of the transport `among` the group.
        If `timed`, `agreed_at` is set by the time that that call returns.
        """
        return handshake.subject.lineage

    def repeatable(self, group: Group) -> Handshake | None:
        """The latest handshake, if it was of `group`, and one header on the channel would be all of another like it."""
        return None
