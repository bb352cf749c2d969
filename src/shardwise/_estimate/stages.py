"""Dry runs of a job whose ranks do different things, as the stages of a pipeline do.

Such ranks tell each other what they could not work out, by `broadcast`. So each rank that is waited for gets a dry run
too, in a process of its own, since a script cannot run twice at once in one.
"""

import multiprocessing
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from shardwise._estimate.clock import DryRun, current_clock
from shardwise._estimate.dry_run import FakeTransport, NeedsPeers, simulate
from shardwise.dist.layout.mesh import Group

Key = tuple[int, Group, int]  # a rank, and one of its broadcasts: the group, and how many that has had before


def dry_runs(script: Callable[[], object], transport: FakeTransport) -> dict[int, DryRun]:
    """That of the transport's rank, and of the first rank of each stage if there are stages."""
    try:
        return {transport.rank: simulate(script, transport)}
    except NeedsPeers:
        return _Switchboard(script, transport).run()


class _Connected(FakeTransport):
    def __init__(self, like: FakeTransport, rank: int, switchboard: Connection) -> None:
        super().__init__(rank, like.size, like.machine)
        self.choose_mesh, self._switchboard, self._counts = like.choose_mesh, switchboard, Counter[Group]()

    def broadcast_json(self, value: Any, root: int, group: Group) -> Any:
        """It also ends only when the root and the first receiver have both come, which makes a pipeline's bubbles."""
        clock, count = current_clock.get(), self._counts[group]
        self._counts[group] += 1
        self._switchboard.send(("post", (self.rank, group, count), (value, clock.now)))
        for rank in group[:2]:
            self._switchboard.send(("ask", (rank, group, count), None))
            theirs, moment = self._switchboard.recv()
            clock.wait_until(moment)
            value = theirs if rank == root else value
        return value


class _Switchboard:
    def __init__(self, script: Callable[[], object], transport: FakeTransport) -> None:
        self._script, self._transport = script, transport
        self._processes: dict[int, Any] = {}
        self._running: dict[Connection, int] = {}

    def run(self) -> dict[int, DryRun]:
        try:
            self._start(self._transport.rank)
            return self._serve()
        finally:
            for process in self._processes.values():
                process.kill()
                process.join()

    def _serve(self) -> dict[int, DryRun]:
        posted: dict[Key, Any] = {}
        asked: dict[Connection, Key] = {}
        steps = {}
        while self._running:
            if len(asked) == len(self._running):
                raise SystemExit(f"the ranks {sorted(self._running.values())} wait for a message that no rank sends")
            line: Any = wait(list(self._running))[0]
            try:
                topic, key, content = line.recv()
            except EOFError:  # it has printed its error
                self._processes[self._running[line]].join()
                raise SystemExit(f"the dry run of rank {self._running[line]} has failed") from None
            if topic == "post":
                posted[key] = content
            elif topic == "ask":
                asked[line] = key
                self._start(key[0])
            else:
                steps[self._running.pop(line)] = content
            for answered in [line for line, key in asked.items() if key in posted]:
                answered.send(posted[asked.pop(answered)])
        return dict(sorted(steps.items()))

    def _start(self, rank: int) -> None:
        def work() -> None:
            far.send(("done", None, simulate(self._script, _Connected(self._transport, rank, far))))

        if rank not in self._processes:
            near, far = multiprocessing.Pipe()
            self._processes[rank] = multiprocessing.get_context("fork").Process(target=work)
            self._processes[rank].start()
            self._running[near] = rank
            far.close()
