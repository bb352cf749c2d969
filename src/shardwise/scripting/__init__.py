"""The chores of a training script that runs on many ranks: flags, errors, text, progress, logs and checkpoints.

Every rank makes the same calls, and rank 0 does the printing and the writing. A mistake of the person who runs the
script, such as a missing file, ends the job through `fail`, with one line and no traceback.
"""

from shardwise.scripting._arguments import ArgumentParser, parse_mesh
from shardwise.scripting._checkpointer import Checkpointer
from shardwise.scripting._console import Progress, fail, fail_on, printable
from shardwise.scripting._corpus import Corpus
from shardwise.scripting._expert_load import ExpertLoad
from shardwise.scripting._files import JsonLog, check_output, read_text
from shardwise.scripting._plotting import plot_run
from shardwise.scripting._sampling import generate

__all__ = [
    "ArgumentParser",
    "Checkpointer",
    "Corpus",
    "ExpertLoad",
    "JsonLog",
    "Progress",
    "check_output",
    "fail",
    "fail_on",
    "generate",
    "parse_mesh",
    "plot_run",
    "printable",
    "read_text",
]
