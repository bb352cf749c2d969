"""The time of a simulated rank, and a tally of what it has done."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from shardwise._estimate.machine import Machine, Work
from shardwise.dist.comm.tracing import Collective


@dataclass
class Traffic:
    calls: int = 0
    bytes: int = 0  # of the inputs
    sent: int = 0
    seconds: float = 0  # on the link, whether or not the rank computes meanwhile


@dataclass
class DryRun:
    """What one rank does in a training step, and what it holds."""

    span: str = "the whole script, which never steps an optimizer"
    seconds: float = 0
    computing: float = 0  # the part of those in which it waits for no other rank
    work: Work = field(default_factory=Work)
    traffic: dict[str, Traffic] = field(default_factory=dict)  # by mesh axes, joined with "+"
    peak_bytes: int = 0
    resting_bytes: int = 0  # at the end of the step
    parameters: int = 0  # in all, of those that optimizers step

    @property
    def sent(self) -> int:
        return sum(row.sent for row in self.traffic.values())


class Clock:
    """A rank computes one thing at a time, and its link to other machines carries one collective at a time."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.step, self.now = machine, DryRun(), 0.0
        self._link_free = 0.0
        self._could_go_on_at: float | None = None  # had the latest collective run in the background

    def compute(self, work: Work) -> None:
        step, seconds = self.step, self.machine.seconds(work)
        step.work, step.computing = Work(*map(operator.add, step.work, work)), step.computing + seconds
        self.now += seconds

    def communicate(self, entry: Collective) -> None:
        link, row = (
            self.machine.link(entry.ranks, entry.axes),
            self.step.traffic.setdefault("+".join(entry.axes) or "-", Traffic()),
        )
        seconds = link.seconds(entry.kind, entry.nbytes)
        row.calls, row.bytes = row.calls + 1, row.bytes + entry.nbytes
        row.sent, row.seconds = row.sent + link.sent(entry.kind, entry.nbytes), row.seconds + seconds
        self.compute(Work(calls=1))
        if link.is_network:
            self.wait_until(self._link_free)  # even a handshake queues behind the data that is on its way
            self._could_go_on_at, self._link_free = self.now + link.latency, self.now + seconds
        else:
            self._could_go_on_at = None
        self.now += seconds

    def overlap(self) -> Callable[[], None]:
        """Let the latest collective run in the background, if it can. Returns what waits for it."""
        end, self.now = self.now, self._could_go_on_at or self.now
        return lambda: self.wait_until(end)

    def wait_until(self, moment: float) -> None:
        self.now = max(self.now, moment)


current_clock: ContextVar[Clock] = ContextVar("clock", default=Clock(Machine()))  # noqa: B039  (outside a dry run)
