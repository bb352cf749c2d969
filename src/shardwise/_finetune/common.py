"""What both commands do."""

import sys
from datetime import date

from shardwise import scripting
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.dist.devices import checked_device
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.runtime.world import get_rank

# What a wrong name, flag or file raises. It is shown as one line, with no traceback.
MISTAKES = (OSError, ValueError, MemoryError)


def checked_mesh(text: str, device: str) -> ProcessMesh:
    with scripting.fail_on(RuntimeError):
        checked_device(device)
    return scripting.parse_mesh(text, axes=("dp", "ep", "tp"))


def agreed_date(given: date | str | None) -> date:
    """By default today's on rank 0, since ranks may start on either side of midnight."""
    return date.fromisoformat(all_gather_json(str(given or date.today()), "for the date")[0])


def note(text: str) -> None:
    """On standard error, beside the progress bar, so that standard output has the results alone."""
    if get_rank() == 0:
        print(scripting.printable(text), file=sys.stderr, flush=True)
