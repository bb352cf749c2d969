"""Small JSON messages between the ranks' guards, apart from all other traffic. Importing this module starts MPI."""

import json
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

Message = tuple[int, str, Any]  # the sender's rank, a topic and the content


class Mailbox:
    """Neither sending nor receiving blocks, since the other rank may never answer."""

    def __init__(self, world: MPI.Intracomm) -> None:
        self.communicator = world.Dup()
        self._unfinished: list[MPI.Request] = []

    def send(self, peer: int, topic: str, content: Any) -> None:
        self._unfinished = [request for request in self._unfinished if not request.Test()]
        self._unfinished.append(self.communicator.Isend(json.dumps([topic, content]).encode(), peer))

    def receive(self) -> Iterator[Message]:
        """The messages that have arrived by now."""
        found = MPI.Status()
        # Some libraries see a message only at the probe after the one that has let it arrive.
        while self.communicator.Iprobe(status=found) or self.communicator.Iprobe(status=found):
            text = bytearray(found.Get_count())
            self.communicator.Recv(text, found.source)
            topic, content = json.loads(text)
            yield found.source, topic, content
