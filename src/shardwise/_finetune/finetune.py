"""`shardwise finetune`. All that can be refused is refused before the first step, and before anything is written."""

import contextlib
import json
import math
import os
import signal
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from shlex import quote
from time import perf_counter
from typing import Any, NamedTuple

import xxhash

from shardwise import models, optim, scripting
from shardwise._finetune.batches import Batches, Rows, fit, hold_out, pack, row_length
from shardwise._finetune.common import MISTAKES, agreed_date, checked_mesh, note
from shardwise._finetune.examples import Example, read_examples
from shardwise._finetune.output import ADAPTER_FOLDER, Output
from shardwise._finetune.planning import fastest_that_fits, meshes_for
from shardwise._finetune.trainer import Recipe, Trainer, batch_axes
from shardwise._functions.random import manual_seed
from shardwise._training.checkpoint.files import replace_atomically
from shardwise.core.tensor.dtypes import as_dtype
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.runtime.world import get_rank
from shardwise.models._hub import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, read_json, shard_names
from shardwise.models._saving import save_model

_LORA_RANK, _LORA_RATE, _FULL_RATE = 16, 2e-4, 1e-5
_WARMUP_SHARE, _FINAL_RATE_FACTOR = 0.05, 0.1
_TOKENS_AT_ONCE = 1024  # on a rank; more would take memory, and gain little speed
_FIELDS_SHOWN = 10
_SAMPLES, _SAMPLE_BYTES = 256, 4096
_LABELS = ("_name_or_path", "transformers_version")  # keys of a config that say nothing about the model
_BAR = "step {n_fmt}/{total_fmt} |{bar:10}| {remaining} left{postfix}"


class Data(NamedTuple):
    training: Rows
    validation: Rows
    has_chats: bool
    end_of_turn: int | None  # the token with which they teach the model to end an answer
    day: date  # that the chat template was given


class _ValidationStoppedError(Exception):
    """A signal to stop has come before the validation's end."""


def finetune(args: Namespace) -> None:
    mesh = checked_mesh(args.mesh or "dp=-1", args.device)
    with Output(args.output) as output:
        with scripting.fail_on(*MISTAKES):
            output.check([Path(args.model), *args.data], args.resume, args.overwrite)
            data = _prepare_data(args, agreed_date(args.date or (output.record["date"] if output.resumes else None)))
            trainer = _prepare_trainer(args, mesh if args.mesh else None, data.training)
            if not output.resumes:
                output.claim(model=args.model, date=str(data.day), command=["shardwise", *args.argv])
        val_losses = _train(args, output, trainer, data)
        with scripting.fail_on(*MISTAKES):
            _finish(args, output, trainer.model, val_losses, data)


def _train(args: Namespace, output: Output, trainer: Trainer, data: Data) -> list[float]:
    """Returns the validation losses of the whole run, earlier jobs included."""
    batches = Batches(data.training, args.batch_size, args.seed)
    steps = args.steps or math.ceil(args.epochs * batches.per_epoch)
    warmup = math.ceil(_WARMUP_SHARE * steps)
    schedule = optim.CosineSchedule(trainer.optimizer, steps, warmup_steps=warmup, final_factor=_FINAL_RATE_FACTOR)
    state: dict[str, Any] = {"weights": trainer.weights, "optimizer": trainer.optimizer, "schedule": schedule}
    state |= {"steps": steps, "val_losses": [], "is_validation_due": True}
    run = _checkpointer(args, output, state, trainer.recipe, data)
    if run.steps_done > steps:
        scripting.fail(f"the run has taken {run.steps_done:,} steps already; give it more --epochs or --steps")
    if state["steps"] != steps:
        note(f"the run was to have {state['steps']:,} steps; the learning rate now follows a schedule of {steps:,}")
        state["steps"] = steps
    trained = sum(weight.size for weight in trainer.weights.values())
    note(f"training {trained:,} weights for {steps:,} step(s), at {batches.per_epoch:,} to an epoch")

    def until_stopped(parts: list[Rows]) -> Iterator[Rows]:
        with scripting.Progress(desc="validating", total=len(parts), unit="batch", leave=False) as bar:
            for part in parts:
                if run.must_stop():
                    raise _ValidationStoppedError
                yield part
                bar.update()

    def validate(step: int) -> None:
        """If it is due. One that a signal cuts short stays due, for the job that resumes."""
        with contextlib.suppress(_ValidationStoppedError):
            if state["is_validation_due"] and (parts := data.validation.chunks(trainer.recipe.rows_at_once)):
                state["val_losses"].append(trainer.validate(until_stopped(parts)))
                log.write(step=step, val_loss=state["val_losses"][-1])
            state["is_validation_due"] = False

    if output.resumes and run.steps_done < steps:
        with scripting.fail_on(*MISTAKES):
            output.reopen()
    with scripting.JsonLog(output.log, run.steps_done) as log, run, _stopping_gently():
        was_due = state["is_validation_due"]
        validate(run.steps_done)
        if state["is_validation_due"]:
            if get_rank() == 0:
                print("stopped before it took a step; add --resume to go on")
            sys.exit(0)
        if was_due and output.resumes:
            run.save()  # or the next job would log this validation again
        with scripting.Progress(desc="training", total=steps, initial=run.steps_done, bar_format=_BAR) as bar:
            for step in range(run.steps_done + 1, steps + 1):
                figures = _take_step(trainer, batches.of_step(step), step)
                schedule.step()
                log.write(step=step, epoch=step / batches.per_epoch, **figures)
                state["is_validation_due"] = step % (args.eval_every or batches.per_epoch) == 0 or step == steps
                validate(step)
                held_out = "".join(f", held out {loss:.3f}" for loss in state["val_losses"][-1:])
                bar.report(f"loss {figures['loss']:.3f}{held_out}, {figures['tokens_per_second']:,.0f} tokens/s")
                bar.update()
                run.step()
    return state["val_losses"]


def _prepare_data(args: Namespace, day: date) -> Data:
    """It needs only the model's small files, so a bad line is found before the weights are downloaded."""
    folder = models.fetch(args.model, revision=args.revision, weights=False)
    if (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"{args.model!r} is an adapter; name a whole model, such as one that --merge has written")
    config = models.read_config(folder)
    tokenizer = models.load_tokenizer(folder, today=day)
    examples = read_examples(args.data, tokenizer, config.vocab_size)
    length = args.max_length or row_length(examples, config.max_position_embeddings)
    if not 2 <= length <= config.max_position_embeddings:
        raise ValueError(f"--max-length must be from 2 to this model's {config.max_position_embeddings}")
    note(f"read {len(examples):,} example(s)")
    if ignored := Counter(name for example in examples for name in example.ignored).most_common(_FIELDS_SHOWN):
        note("fields that are not trained on: " + ", ".join(f"{json.dumps(name)} in {n:,}" for name, n in ignored))
    examples, notices = fit(examples, length)
    for notice in notices:
        note(notice)
    if not examples:
        raise ValueError(f"no example has any of its answer within {length:,} tokens; raise --max-length")

    def packed(name: str, part: Sequence[Example]) -> Rows:
        rows = pack(part, length, args.seed)
        tokens = f"{rows.filled.sum():,} tokens, {rows.targets:,} of them in the loss"
        note(f"{name}: {len(part):,} example(s) in {rows.size:,} row(s) of {length:,}; {tokens}")
        return rows

    training, validation = hold_out(examples, args.validation, args.seed)
    has_chats = any(example.form == "chat" for example in examples)
    end_of_turn = None
    with contextlib.suppress(ValueError):  # a template may refuse a chat that is as bare as the one it is tried on
        end_of_turn = tokenizer.end_of_turn_id() if has_chats else None
    return Data(packed("training", training), packed("validation", validation), has_chats, end_of_turn, day)


def _prepare_trainer(args: Namespace, mesh: ProcessMesh | None, rows: Rows) -> Trainer:
    # In 16 bits, gradients would be rounded after each micro-batch, and most of a small update would be lost.
    open_model = partial(models.from_pretrained, dtype="float32" if args.full else None)  # which reads no weight yet
    folder, rows = models.fetch(args.model, revision=args.revision), rows.take(slice(args.batch_size))
    ladders = [_recipes(args, each, rows) for each in ([mesh] if mesh else meshes_for(models.read_config(folder)))]
    limit = args.memory and args.memory * 2**30
    recipe, need, seconds = fastest_that_fits(ladders, partial(open_model, folder), rows, args.device, limit)
    note(f"plan: {recipe}, predicted to take {seconds:.2g} s a step")
    note(f"memory: {need}, with {recipe.micro_batch} row(s) at once on a rank" + ", recomputed" * recipe.recompute)
    if args.batch_size < (ways := math.prod(batch_axes(recipe.mesh).values())):
        note(f"a step's {args.batch_size} row(s) leave some of the {ways} ranks without any; raise --batch-size")
    model = open_model(args.model, mesh=recipe.mesh, device=args.device, revision=args.revision)
    manual_seed(args.seed)  # only now, since each dry run draws too
    return Trainer(model, recipe)


def _recipes(args: Namespace, mesh: ProcessMesh, rows: Rows) -> list[Recipe]:
    """Those that the flags allow, from the fastest to the one that needs the least memory."""
    ways = math.prod(batch_axes(mesh).values())
    most = min(args.micro_batch or max(_TOKENS_AT_ONCE // rows.ids.shape[1], 1), math.ceil(rows.size / ways))
    least, zero = most if args.micro_batch else 1, int(args.full and ways > 1) if args.zero is None else args.zero
    leanest, recomputes = (
        3 if args.zero is None and ways > 1 else zero,
        (bool(args.recompute), args.recompute is not False),
    )
    divisions = [
        (zero, most, recomputes[0]),
        *((zero, least, each) for each in recomputes),
        (leanest, least, recomputes[1]),
    ]
    lora = {"rank": args.lora_rank or _LORA_RANK, "alpha": args.lora_alpha, "targets": args.lora_targets}
    lr = args.lr or (_FULL_RATE if args.full else _LORA_RATE)
    recipe_for = partial(Recipe, None if args.full else lora, lr, mesh, merge=args.merge and not args.full)
    return [recipe_for(*division) for division in dict.fromkeys(divisions)]


def _checkpointer(
    args: Namespace, output: Output, state: dict[str, Any], recipe: Recipe, data: Data
) -> scripting.Checkpointer:
    """The order of the settings decides which is blamed, and several of them change the data's checksum."""
    lora = {f"lora_{name}": value for name, value in (recipe.lora or {}).items()}
    settings = {"full": args.full, **lora, "lr": recipe.lr, "batch_size": args.batch_size, "seed": args.seed}
    settings |= {"max_length": data.training.ids.shape[1], "validation": args.validation, "date": str(data.day)}
    weights = models.fetch(args.model, revision=args.revision)
    checksums = {"model": _checksum(weights), "data": data.training.checksum() + data.validation.checksum()}
    run = scripting.Checkpointer(output.checkpoint, state, args.save_every, output.resumes, settings, checksums)
    if args.resume:
        note(f"resuming after step {run.steps_done:,}" if output.resumes else "there is no checkpoint to resume yet")
    return run


def _checksum(model: Path) -> str:
    """Of the config, and of samples from all over the weights: enough to tell two models apart, wherever they are."""
    settings = {key: value for key, value in read_json(model / CONFIG).items() if key not in _LABELS}
    digest = xxhash.xxh32(json.dumps(settings, sort_keys=True).encode())
    for name in [WEIGHTS] if (model / WEIGHTS).is_file() else shard_names(model / INDEX):
        path = model / name
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


@contextlib.contextmanager
def _stopping_gently() -> Iterator[None]:
    """Ctrl-C and SIGUSR1 stand for SIGTERM, on which a `Checkpointer` saves. A second Ctrl-C ends the process."""

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        if get_rank() == 0:  # not through `sys.stderr`, which the handler may have interrupted
            os.write(2, b"\nstopping at the end of this step, to save it; Ctrl-C stops at once\n")

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _take_step(trainer: Trainer, batch: Rows, step: int) -> dict[str, float]:
    """The figures for the log."""
    start, lr, tokens = perf_counter(), trainer.optimizer.lr, int(batch.filled.sum())
    loss, norm = trainer.step(batch)
    if not math.isfinite(loss + norm):
        scripting.fail(f"at step {step} the loss is {loss:.3g} and its gradient's norm {norm:.3g}; try a lower --lr")
    rate = round(tokens / (perf_counter() - start), 1)
    return {"loss": loss, "lr": lr, "grad_norm": norm, "tokens": tokens, "tokens_per_second": rate}


def _finish(args: Namespace, output: Output, model: models.CausalLM, losses: list[float], data: Data) -> None:
    is_whole = args.merge or args.full

    def save(folder: Path) -> None:
        adapter = folder / ADAPTER_FOLDER if is_whole else folder
        if is_whole:
            save_model(model, folder, merge=not args.full, dtype=args.dtype and as_dtype(args.dtype))
        if not args.full:
            models.save_lora(model, adapter)
        if data.end_of_turn is not None:
            output.on_rank_0(partial(_add_end, model, data.end_of_turn, {folder} if args.full else {folder, adapter}))

    output.publish(save)
    if get_rank() == 0:
        if losses:
            print(f"held-out loss: {losses[0]:.4f} before, {losses[-1]:.4f} after" + ", unrounded" * bool(args.dtype))
        if args.dtype:
            print(f"rounding to {args.dtype} can undo much of a small update, so the written model may do worse")
        if is_whole and not args.full:
            print(f"kept the exact adapter in {str(args.output / ADAPTER_FOLDER)!r}")
        print(f"wrote the {'model' if is_whole else 'adapter'} to {str(args.output)!r}; to try it:")
        print(f'  shardwise generate {quote(str(args.output))}{" --raw" * (not data.has_chats)} --prompt "..."')


def _add_end(model: models.CausalLM, token: int, folders: set[Path]) -> None:
    """Make `token` one at which generation stops, or other programs would write on past the end of an answer."""
    if token in model.config.eos_token_ids:
        return
    # Where there is such a file, transformers takes none of these from the config.
    tokens = {key: model._description.settings.get(key) for key in ("bos_token_id", "pad_token_id")}
    for path in (folder / GENERATION_CONFIG for folder in folders):
        settings = (read_json(path) if path.is_file() else tokens) | {
            "eos_token_id": [*model.config.eos_token_ids, token]
        }
        replace_atomically(path, [json.dumps(settings, indent=2).encode() + b"\n"])
