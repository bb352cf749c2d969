"""Run or fine-tune a pretrained GPT-2, tensor-parallel over all ranks.

    mpiexec -n 2 python examples/gpt2.py --prompt "A cluster of small computers can" --tokens 12
    mpiexec -n 2 python examples/gpt2.py --prompt "ROMEO:" --finetune plays.txt --output romeo
    mpiexec -n 2 python examples/gpt2.py --prompt "ROMEO:" --finetune plays.txt --experts 4

All that makes it parallel is the mesh's axis "tp", along which `from_pretrained` splits the model.
"""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import shardwise as sw
from shardwise import models, nn, optim, scripting

WINDOW, BATCH, BALANCE_WEIGHT, MAX_NORM, MAX_EXPERTS = 64, 4, 0.01, 1.0, 256


def add_experts(model: models.CausalLM, mesh: sw.ProcessMesh, count: int) -> None:
    """Turn each MLP into `count` copies behind a gate. A token's two weights sum to 1, so no logit changes."""
    config = model.config
    if config.activation == "swiglu":
        scripting.fail("--experts is for models with GPT-2's kind of MLP")
    for layer in model.layers:
        moe = nn.MoE(config.hidden_size, config.intermediate_size, count, min(count, 2), activation=config.activation)
        sw.shard_layer(moe, mesh, {"experts.*": [sw.Shard(0)]})
        for name, weight in layer.mlp.named_parameters():
            stack = getattr(moe.experts, name.replace("_proj.", "_"))  # up_proj.weight goes into up_weight
            stack.assign(np.broadcast_to(weight.numpy(), stack.shape))
        layer.mlp = moe


@sw.no_grad()
def generate(model: models.CausalLM, prompt: list[int], count: int) -> dict[str, Any]:
    """The prompt's loss, the likeliest tokens after it, and `count` tokens that are each the likeliest."""
    output = model([prompt], labels=[prompt] if prompt[1:] else None)
    top_logits, top_ids = output.logits[0, -1].topk(min(5, model.config.vocab_size))
    ids = model.generate([prompt], max_new_tokens=count, eos_token_id=None)[0, len(prompt) :]
    return {
        "prompt_ids": prompt,
        "prompt_loss": None if output.loss is None else output.loss.item(),
        "top5_ids": top_ids.tolist(),
        "top5_logits": top_logits.tolist(),
        "greedy_ids": ids.tolist(),
    }


def finetune(model: models.CausalLM, ids: list[int], mesh: sw.ProcessMesh, rate: float, seed: int) -> Iterator[float]:
    """Train on shuffled windows of `ids`, yielding each step's loss. The model stays in eval mode, without dropout."""
    length = min(WINDOW, model.config.max_position_embeddings, len(ids))
    windows = np.lib.stride_tricks.sliding_window_view(np.array(ids), length)[::length]
    loader = sw.shard_dataloader(windows, mesh, [sw.Replicate()], batch_size=BATCH, shuffle=True, seed=seed)
    optimizer = optim.AdamW(model.parameters(), lr=rate)
    while True:
        for batch in loader:
            output = model(batch, labels=batch)
            (output.loss + BALANCE_WEIGHT * sum(stats.balance_loss for stats in output.moe_stats)).backward()
            optim.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            yield output.loss.item()


def parse_arguments() -> Namespace:
    parser = scripting.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    add("--prompt", default="A cluster of small computers can", metavar="TEXT", help="the text to continue")
    add("--tokens", type=int, default=20, metavar="N", help="how many tokens to add")
    add("--experts", type=int, default=0, metavar="E", help="first turn each MLP into E copies behind a gate")
    add("--finetune", type=Path, metavar="FILE", help="first train on this UTF-8 text")
    add("--steps", type=int, default=20, help="optimizer steps of fine-tuning")
    add("--lr", type=float, default=5e-5, help="its learning rate")
    add("--seed", type=int, default=0, help="for the gates and the order of the text")
    add("--output", type=Path, metavar="FOLDER", help="a new folder for the model, which --model then opens")
    add("--log", type=Path, metavar="FILE", help="JSON lines: each step's loss, and then ids, logits and loss")
    args = parser.parse_args()
    if min(args.tokens, args.steps) < 0 or not 0 <= args.lr < 1:
        scripting.fail("--tokens and --steps must not be negative, and --lr must be at least 0 and below 1")
    if not 0 <= args.experts <= MAX_EXPERTS:
        scripting.fail(f"--experts must be between 0 and {MAX_EXPERTS}")
    if args.output and args.experts:
        scripting.fail("--output cannot be used with --experts, since GPT-2's files have no place for experts")
    if args.output and os.path.lexists(args.output):
        scripting.fail(f"--output {str(args.output)!r} exists already; name a new folder")
    return args


def main() -> None:
    args = parse_arguments()
    text = scripting.read_text(args.finetune) if args.finetune else ""
    mesh = sw.init_mesh(tp=-1)
    sw.manual_seed(args.seed)
    with scripting.fail_on(OSError, ValueError, prefix=f"cannot load {args.model!r}: "):
        model = models.from_pretrained(args.model, mesh=mesh, dtype="float32")
        tokenizer = models.load_tokenizer(args.model)
    files = [path for name in ("*config.json", "tokenizer.json", "*.safetensors*") for path in model.folder.glob(name)]
    scripting.check_output("--log", args.log, keep=[args.finetune, args.output, *files])
    scripting.check_output("--output", args.output)
    if args.experts:
        add_experts(model, mesh, args.experts)

    prompt = tokenizer.encode(os.fsencode(args.prompt).decode(errors="replace"))
    room = model.config.max_position_embeddings
    if not prompt:
        scripting.fail("--prompt is empty; give some text to continue")
    if len(prompt) + max(args.tokens - 1, 0) > room:
        scripting.fail(f"{len(prompt)} tokens of prompt and {args.tokens} more exceed the model's {room} positions")
    training_ids = tokenizer.encode(text)
    if args.finetune and len(training_ids) < 2:
        scripting.fail(f"{str(args.finetune)!r} is {'too short' if text else 'empty'}: it needs at least 2 tokens")

    with scripting.JsonLog(args.log) as log:
        if args.finetune:
            losses = itertools.islice(finetune(model, training_ids, mesh, args.lr, args.seed), args.steps)
            with scripting.Progress(losses, "fine-tuning", total=args.steps) as bar:
                for step, loss in enumerate(bar, start=1):
                    bar.report(f"loss {loss:.3f}")
                    log.write(step=step, loss=loss)
        if args.output:
            with scripting.fail_on(OSError):
                model.save_pretrained(args.output)
        result = generate(model, prompt, args.tokens)
        continuation = tokenizer.decode(result["greedy_ids"])
        log.write(**result, greedy_text=continuation)
    if sw.get_rank() == 0:
        print(scripting.printable(continuation))


if __name__ == "__main__":
    main()
