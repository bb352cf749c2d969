"""`shardwise generate`."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from shardwise import models, scripting
from shardwise._finetune.common import MISTAKES, agreed_date, checked_mesh, note
from shardwise._finetune.output import ADAPTER_FOLDER, is_run, is_unfinished
from shardwise._functions.random import Generator
from shardwise.dist.runtime.world import get_rank
from shardwise.models._hub import ADAPTER_CONFIG, CONFIG, read_json


def generate(args: Namespace) -> None:
    mesh = checked_mesh(args.mesh, args.device)
    with scripting.fail_on(*MISTAKES):
        folder = models.fetch(args.model, revision=args.revision, weights=False)
        is_adapter = (folder / ADAPTER_CONFIG).is_file()
        if is_run(folder) and not is_adapter and not (folder / CONFIG).is_file():
            raise ValueError(f"the run in {args.model!r} has not finished; add --resume to its `shardwise finetune`")
        if is_unfinished(folder) or (folder.name == ADAPTER_FOLDER and is_unfinished(folder.parent)):
            note("this is an earlier run's result, since the last has not finished; add --resume to its command")
        base = _base_of(folder) if is_adapter else folder
        config = models.read_config(base)
        source = folder if (folder / "tokenizer.json").is_file() else base
        tokenizer = models.load_tokenizer(source, today=agreed_date(args.date))
        prompt, ends = _prompt(args, tokenizer)
        if (room := config.max_position_embeddings - len(prompt)) < 1:
            raise ValueError(f"the prompt has {len(prompt):,} tokens, and leaves no room in this model; shorten it")

        whole = models.fetch(args.model, revision=args.revision)
        model = models.from_pretrained(_base_of(folder, True) if is_adapter else whole, mesh=mesh, device=args.device)
        if is_adapter:
            models.load_lora(model, whole)
    ends = sorted({*ends, *config.eos_token_ids})
    most, times = min(args.max_new_tokens, room), []
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    steps = model.stream([prompt], max_new_tokens=most, eos_token_id=ends, generator=Generator(args.seed), **sampling)
    answer: list[int] = []

    def tokens() -> Iterator[int]:
        for (token,) in steps:
            times.append(perf_counter())
            if token not in ends:
                answer.append(token)
                yield token

    with scripting.fail_on(ValueError):
        for piece in tokenizer.decode_stream(tokens(), after=prompt if _is_raw(args, tokenizer) else ()):
            _show(piece)
    _show("\n")
    if len(answer) == most:
        remedy = "raise --max-new-tokens for more" if most < room else "the model's context is full"
        note(f"stopped after {most:,} tokens; {remedy}")
    if len(times) > 1:
        note(f"{(len(times) - 1) / (times[-1] - times[0]):,.1f} tokens/s after the first")


def _base_of(adapter: Path, weights: bool = False) -> Path:
    settings = read_json(adapter / ADAPTER_CONFIG)
    remedy = f"set base_model_name_or_path in {str(adapter / ADAPTER_CONFIG)!r} to its hub id or folder"
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise ValueError(f"the adapter does not name its base model; {remedy}")
    try:
        return models.fetch(name, revision=settings.get("revision"), weights=weights)
    except FileNotFoundError as error:
        raise ValueError(f"the adapter's base model is missing: {error}; {remedy}") from None


def _is_raw(args: Namespace, tokenizer: models.Tokenizer) -> bool:
    return args.raw or (args.system is None and not tokenizer.has_chat_template)


def _prompt(args: Namespace, tokenizer: models.Tokenizer) -> tuple[list[int], list[int]]:
    """Its ids, and those that end what follows it."""
    if not args.prompt.strip():
        raise ValueError("--prompt is empty")
    if _is_raw(args, tokenizer):
        ids, end_of_turn = tokenizer.encode(args.prompt), None
    else:
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        ids = tokenizer.encode_chat([*system, {"role": "user", "content": args.prompt}], add_generation_prompt=True)
        end_of_turn = tokenizer.end_of_turn_id()
    return ids, [end for end in (tokenizer.eos_token_id, end_of_turn) if end is not None]


def _show(text: str) -> None:
    if get_rank() == 0:
        print(scripting.printable(text), end="", flush=True)
