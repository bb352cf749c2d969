"""The flags of `shardwise finetune` and `shardwise generate`, and the way to their ranks."""

import importlib.util
import os
import signal
import sys
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from datetime import date

from shardwise._cli import flags
from shardwise._cli.job import IS_LAUNCHED, run_on_ranks
from shardwise._debug.scripts import launcher
from shardwise._finetune.output import is_run
from shardwise.dist.devices import DEVICES
from shardwise.dist.runtime.world import get_world_size

_LIBRARIES = ("huggingface_hub", "jinja2", "tokenizers")
_DTYPES = ("bfloat16", "float16")


def add_finetune_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", type=os.path.expanduser, help="a Hugging Face id, or a model's folder")
    add("--data", type=flags.path, nargs="+", action="extend", required=True, metavar="FILE", help="JSONL or text")
    add("--output", type=flags.path, required=True, metavar="DIR", help="a new folder for the result and checkpoint")
    add("--merge", action="store_true", help="write a whole model, and put the LoRA adapter in DIR/adapter")
    add("--dtype", choices=_DTYPES, help="round a whole model to this, for a smaller file (default: no rounding)")
    again = command.add_mutually_exclusive_group().add_argument
    again("--resume", action="store_true", help="go on from the checkpoint in --output, if there is one yet")
    again("--overwrite", action="store_true", help="replace an earlier run in --output")

    add = command.add_argument_group("what is trained").add_argument
    add("--full", action="store_true", help="all the weights, and no LoRA adapter")
    add("--lora-rank", type=flags.count, metavar="R", help="the adapter's rank (default: 16)")
    add("--lora-alpha", type=flags.positive, metavar="A", help="its update is scaled by A / R (default: 2R)")
    add("--lora-targets", nargs="+", metavar="NAME", help="such as q_proj up_proj (default: attention's projections)")

    add = command.add_argument_group("how it learns").add_argument
    length = command.add_mutually_exclusive_group().add_argument
    length("--epochs", type=flags.positive, default=3, help="passes over the data (default: 3)")
    length("--steps", type=flags.count, help="optimizer steps, in place of --epochs")
    add("--lr", type=flags.positive, help="the peak learning rate (default: 2e-4, or 1e-5 with --full)")
    add("--batch-size", type=flags.count, default=4, metavar="ROWS", help="in a step, on all ranks (default: 4)")
    fitting = "to fit the data, from 256 to 2048, but texts are split at 512"
    add("--max-length", type=flags.count, metavar="TOKENS", help=f"of a row (default: {fitting})")
    add("--validation", type=flags.share, default=0.05, metavar="SHARE", help="of examples held out (default: 0.05)")
    add("--eval-every", type=flags.count, metavar="STEPS", help="between validations (default: an epoch)")
    add("--save-every", type=flags.count, default=50, metavar="STEPS", help="between checkpoints (default: 50)")
    add("--seed", type=flags.whole, default=0, help="for the adapter, the split and the order (default: 0)")

    add = _add_shared_flags(command, mesh=None)
    add("--micro-batch", type=flags.count, metavar="ROWS", help="that a rank takes at once (default: what fits)")
    add("--recompute", action=BooleanOptionalAction, help="compute activations twice (default: if memory is short)")
    add(
        "--zero", type=int, choices=range(4), help="the ZeRO stage (default: 0, or 1 with --full; 3 if memory is short)"
    )
    add("--memory", type=flags.positive, metavar="GIB", help="to use on each machine or GPU (default: what is free)")


def add_generate_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", type=os.path.expanduser, help="a Hugging Face id, or the folder of a model or a LoRA adapter")
    add("--prompt", required=True, metavar="TEXT", help="the user's message")
    form = command.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="a system message before it")
    form("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--max-new-tokens", type=flags.count, default=512, metavar="N", help="the longest answer (default: 512)")
    add("--temperature", type=flags.amount, default=0, metavar="T", help="above 0, draw tokens at random (default: 0)")
    add("--top-k", type=flags.count, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=flags.positive, metavar="P", help="draw from the fewest tokens whose probability reaches P")
    add("--seed", type=flags.whole, default=0, help="for the draws (default: 0)")
    _add_shared_flags(command, mesh="ep=1,tp=-1")


def _add_shared_flags(command: ArgumentParser, mesh: str | None) -> Callable[..., Action]:
    command.add_argument("--revision", help="a branch, tag or commit of a model on the hub")
    command.add_argument(
        "--date", type=date.fromisoformat, metavar="YYYY-MM-DD", help="for a chat template that prints today's"
    )
    add = command.add_argument_group("speed and memory, which do not change the result").add_argument
    add("-n", dest="ranks", type=flags.ranks, metavar="N", help="start N ranks; leave it out under mpiexec or srun")
    add("--launcher", metavar="COMMAND", help="what takes -n and starts them (default: mpiexec)")
    add(
        "--mesh", default=mesh, help=f"the sizes of the axes dp, ep and tp (default: {mesh or 'the fastest that fits'})"
    )
    add("--device", choices=DEVICES, default="cpu", help="where the model runs (default: cpu)")
    return add


def finetune(arguments: Namespace, parser: ArgumentParser) -> int:
    if arguments.full and (arguments.lora_rank or arguments.lora_alpha or arguments.lora_targets):
        parser.error("--full trains no adapter; leave out either it or the --lora flags")
    if arguments.dtype and not (arguments.merge or arguments.full):
        parser.error("--dtype is for a whole model; add --merge or --full, or leave it out")
    if (status := _elsewhere(arguments, parser, can_save=lambda: is_run(arguments.output))) is not None:
        return status
    from shardwise._finetune.finetune import finetune  # only here, since its libraries are optional

    finetune(arguments)
    return 0


def generate(arguments: Namespace, parser: ArgumentParser) -> int:
    if (arguments.top_k or arguments.top_p) and not arguments.temperature:
        parser.error("--top-k and --top-p need a --temperature above 0, such as 0.7")
    if (arguments.top_p or 0) > 1:
        parser.error("--top-p must be at most 1")
    if (status := _elsewhere(arguments, parser, can_save=lambda: False)) is not None:
        return status
    from shardwise._finetune.generate import generate

    generate(arguments)
    return 0


def _elsewhere(arguments: Namespace, parser: ArgumentParser, can_save: Callable[[], bool]) -> int | None:
    """The status of the job that `-n` asks for; or None if this process is a rank, and is to do the work."""
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        parser.error(f"it needs {', '.join(missing)}; install Shardwise with its `models` extra")
    if arguments.ranks in (None, get_world_size()):
        sys.argv[0] = parser.prog  # with which `scripting.fail` begins its line
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a traceback would tell the user nothing
        return None
    if get_world_size() > 1:
        parser.error(f"-n is {arguments.ranks}, but the launcher has started {get_world_size()} ranks; leave -n out")
    if IS_LAUNCHED in os.environ:  # or each process would start ranks in turn, without end
        parser.error("the launcher has started processes that are not one MPI job; `shardwise doctor` checks it")
    try:
        command = launcher(arguments.launcher)
    except ValueError as error:
        parser.error(str(error))
    return run_on_ranks(command, arguments.ranks, arguments.argv, can_save)
