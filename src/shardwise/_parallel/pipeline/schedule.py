"""The order of a pipeline's work and transfers.

It is one order for the whole job, of which each rank does its own part, so blocking transfers cannot deadlock.
"""

from functools import lru_cache
from typing import NamedTuple

SCHEDULES = ("gpipe", "1f1b")


class Event(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool
    is_transfer: bool = False  # of that pass's result, to the stage that needs it


@lru_cache(maxsize=64)
def events(schedule: str, stages: int, micro_batches: int, with_backward: bool) -> tuple[Event, ...]:
    """In each tick, every stage whose next input has arrived makes one pass; then all their results move."""
    queues = [_passes(schedule, stage, stages, micro_batches, with_backward)[::-1] for stage in range(stages)]
    done: set[Event] = set()
    order: list[Event] = []
    ends = {(0, True), (stages - 1, False)}  # the passes whose results go to no other stage

    def is_ready(event: Event) -> bool:
        source = event.stage + (1 if event.is_backward else -1)
        return not 0 <= source < stages or event._replace(stage=source) in done

    while any(queues):
        tick = [queue.pop() for queue in queues if queue and is_ready(queue[-1])]
        order += tick + [e._replace(is_transfer=True) for e in tick if (e.stage, e.is_backward) not in ends]
        done.update(tick)
    return tuple(order)


def _passes(schedule: str, stage: int, stages: int, count: int, with_backward: bool) -> list[Event]:
    """1F1B runs only as far ahead as there are later stages, and so keeps fewer micro-batches' activations."""
    forward, backward = ([Event(stage, index, back) for index in range(count)] for back in (False, True))
    if not with_backward:
        return forward
    ahead = count if schedule == "gpipe" else min(stages - 1 - stage, count)
    steady = [event for pair in zip(forward[ahead:], backward, strict=False) for event in pair]
    return forward[:ahead] + steady + backward[count - ahead :]
