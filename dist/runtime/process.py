"""What the low layers need to know about this process, but cannot import, since a higher layer owns it.

This is the only way in which `dist` calls upwards. The owner of each field sets it once, as it is imported.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class Process:
    """The defaults describe a process that runs alone, has drawn no random numbers, and has no plugins."""

    local_rank: int = 0  # among the ranks of this machine, for choosing a GPU; set by `runtime.launch`
    rank: Callable[[], int] = lambda: 0  # of the calling thread, for `mesh["name"]`; set by `runtime.world`
    random_state: Callable[[], tuple[int, int]] = lambda: (0, 0)  # (seed, draws); set by `_functions.random`
    describe_plugins: Callable[[], str] = lambda: ""  # a line for each; set by `core.opdef.registry`
    finish_saving: Callable[[], None] = lambda: None  # once all ranks have exited; set by `checkpoint.pending`


this_process = Process()
