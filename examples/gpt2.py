"""Run or fine-tune a pretrained GPT-2, tensor-parallel over all ranks.

    mpiexec -n 2 python examples/gpt2.py --prompt "A cluster of small computers can" --tokens 12
    mpiexec -n 2 python examples/gpt2.py --prompt "ROMEO:" --finetune plays.txt --experts 4

The model is written as if for one process. All that makes it parallel is the table of placements in `load`.
"""

import itertools
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

import shardwise as sw
from shardwise import nn, optim, scripting
from shardwise.nn import functional as F

FILES = ("config.json", "tokenizer.json", "model.safetensors")
USUAL_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
WINDOW, BATCH, BALANCE_WEIGHT, MAX_NORM, MAX_EXPERTS = 64, 4, 0.01, 1.0, 256

Past = dict[nn.Module, tuple[sw.Tensor, sw.Tensor]]  # each attention layer's keys and values so far


@dataclass
class Config:
    """The part of a config.json that is read."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads = config.n_head
        self.query, self.key, self.value, self.out = (nn.Linear(config.n_embd, config.n_embd) for _ in range(4))

    def forward(self, x: sw.Tensor, past: Past) -> sw.Tensor:
        """With a past, `x` is one new token, which may see all of it."""
        by_head = (*x.shape[:2], self.heads, -1)
        q, k, v = (layer(x).reshape(by_head).swapaxes(1, 2) for layer in (self.query, self.key, self.value))
        is_first = self not in past
        if not is_first:
            k, v = (sw.concat([old, new], axis=2) for old, new in zip(past[self], (k, v), strict=True))
        past[self] = k, v
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=is_first).swapaxes(1, 2).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: sw.Tensor) -> tuple[sw.Tensor, None]:
        return self.down(F.gelu(self.up(x), approximate="tanh")), None


class Block(nn.Module):
    def __init__(self, config: Config, experts: int) -> None:
        width, hidden = config.n_embd, config.n_inner or 4 * config.n_embd
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_epsilon) for _ in range(2))
        self.attention = Attention(config)
        # A token's two weights sum to 1, so while the experts are equal, the gate changes nothing.
        self.mlp = nn.MoE(width, hidden, experts, top_k=min(experts, 2)) if experts else MLP(width, hidden)

    def forward(self, x: sw.Tensor, past: Past) -> tuple[sw.Tensor, nn.MoEStats | None]:
        x = x + self.attention(self.norm1(x), past)
        y, stats = self.mlp(self.norm2(x))
        return x + y, stats


class GPT2(nn.Module):
    """Maps ids [batch, length], from position `start` on, to the logits of each next token and the routing's stats."""

    def __init__(self, config: Config, experts: int = 0) -> None:
        self.token = nn.Embedding(config.vocab_size, config.n_embd)
        self.position = nn.Embedding(config.n_positions, config.n_embd)
        self.blocks = nn.ModuleList(Block(config, experts) for _ in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, ids: sw.Tensor, past: Past, start: int = 0) -> tuple[sw.Tensor, list[nn.MoEStats]]:
        x = self.token(ids) + self.position.weight[start : start + ids.shape[1]]
        routing = []
        for block in self.blocks:
            x, stats = block(x, past)
            routing += [stats] if stats else []
        return self.norm(x) @ self.token.weight.T, routing


def weights(path: Path, layers: int, experts: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """A checkpoint's arrays under the names of this model's parameters, one in memory at a time."""
    with safe_open(path, "numpy") as file:
        stored = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118  (it is no dict)

        def read(name: str) -> NDArray[Any]:
            return file.get_tensor(stored.get(name, name))

        yield from [("token.weight", read("wte.weight")), ("position.weight", read("wpe.weight"))]
        for kind in ("weight", "bias"):
            yield f"norm.{kind}", read(f"ln_f.{kind}")
            for layer in range(layers):
                ours, theirs = f"blocks.{layer}", f"h.{layer}"
                for own, other in [("norm1", "ln_1"), ("norm2", "ln_2"), ("attention.out", "attn.c_proj")]:
                    yield f"{ours}.{own}.{kind}", read(f"{theirs}.{other}.{kind}")
                fused = np.split(read(f"{theirs}.attn.c_attn.{kind}"), 3, axis=-1)
                for own, array in zip(("query", "key", "value"), fused, strict=True):
                    yield f"{ours}.attention.{own}.{kind}", array
                for own, other in [("up", "c_fc"), ("down", "c_proj")]:
                    array = read(f"{theirs}.mlp.{other}.{kind}")
                    if experts:
                        yield f"{ours}.mlp.experts.{own}_{kind}", np.broadcast_to(array, (experts, *array.shape))
                    else:
                        yield f"{ours}.mlp.{own}.{kind}", array


def load(folder: Path, mesh: sw.ProcessMesh, experts: int = 0) -> GPT2:
    """The model, split by vocabulary, by heads, and by hidden units or by experts."""
    settings = json.loads((folder / "config.json").read_bytes())
    for name, usual in USUAL_SETTINGS.items():
        if settings.get(name, usual) != usual:
            raise ValueError(f"its config.json must have {name}={usual!r}")
    config = Config(**{field.name: settings[field.name] for field in fields(Config) if field.name in settings})
    rows, columns = [sw.Shard(0)], [sw.Shard(1)]
    placements = {"token.weight": rows, "*.out.weight": rows}
    for name in ("query", "key", "value", *["up"] * (not experts)):
        placements |= {f"*.{name}.weight": columns, f"*.{name}.bias": rows}
    model = sw.shard_layer(
        GPT2(config, experts), mesh, placements | {"*.experts.*" if experts else "*.down.weight": rows}
    )
    parameters = model.state_dict()
    for name, array in weights(folder / "model.safetensors", config.n_layer, experts):
        parameters[name].assign(array)
    return model


def load_tokenizer(folder: Path) -> Any:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step since tokenizers 1.0


@sw.no_grad()
def generate(model: GPT2, prompt: list[int], count: int) -> dict[str, Any]:
    """The prompt's loss, the likeliest tokens after it, and `count` tokens that are each the likeliest."""
    past: Past = {}
    logits, _ = model(sw.tensor([prompt]), past)
    loss = F.cross_entropy(logits[0, :-1], sw.tensor(prompt[1:])).item() if prompt[1:] else None
    top_logits, top_ids = logits[0, -1].topk(min(5, logits.shape[-1]))
    ids: list[int] = []
    while len(ids) < count:
        if ids:
            logits, _ = model(sw.tensor([ids[-1:]]), past, start=len(prompt) + len(ids) - 1)
        ids.append(logits[0, -1].argmax().item())
    scores = {"prompt_loss": loss, "top5_ids": top_ids.tolist(), "top5_logits": top_logits.tolist()}
    return {"prompt_ids": prompt, **scores, "greedy_ids": ids}


def finetune(model: GPT2, ids: list[int], mesh: sw.ProcessMesh, rate: float, seed: int) -> Iterator[float]:
    """Train on shuffled windows of `ids`, yielding each step's loss."""
    length = min(WINDOW, len(model.position.weight), len(ids) - 1)
    windows = np.lib.stride_tricks.sliding_window_view(np.array(ids), length + 1)[::length]
    loader = sw.shard_dataloader(windows, mesh, [sw.Replicate()], batch_size=BATCH, shuffle=True, seed=seed)
    optimizer = optim.AdamW(model.parameters(), lr=rate)
    while True:
        for batch in loader:
            logits, routing = model(batch[:, :-1], {})
            loss = F.cross_entropy(logits, batch[:, 1:])
            (loss + BALANCE_WEIGHT * sum(stats.balance_loss for stats in routing)).backward()
            optim.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()


def folder_of(model: str) -> Path:
    """A download may fail on one rank alone, so that is left to raise, which ends the job."""
    if sw.get_rank() > 0:
        disable_progress_bars()
    is_path = Path(model).exists() or model.startswith((".", "/", "~")) or model.count("/") > 1
    folder = Path(model if is_path else snapshot_download(model, allow_patterns=list(FILES)))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        scripting.fail(f"{model!r} has no {' and no '.join(missing)}; give a GPT-2's folder or name on Hugging Face")
    return folder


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
    add("--log", type=Path, metavar="FILE", help="JSON lines: each step's loss, and then ids, logits and loss")
    args = parser.parse_args()
    if min(args.tokens, args.steps) < 0 or not 0 <= args.lr < 1:
        scripting.fail("--tokens and --steps must not be negative, and --lr must be at least 0 and below 1")
    if not 0 <= args.experts <= MAX_EXPERTS:
        scripting.fail(f"--experts must be between 0 and {MAX_EXPERTS}")
    return args


def main() -> None:
    args = parse_arguments()
    text = scripting.read_text(args.finetune) if args.finetune else ""
    folder, mesh = folder_of(args.model), sw.init_mesh(tp=-1)
    scripting.check_output("--log", args.log, keep=[args.finetune, *(folder / name for name in FILES)])
    sw.manual_seed(args.seed)
    with scripting.fail_on(Exception, prefix=f"cannot load {args.model!r}: "):  # its readers raise nothing narrower
        tokenizer, model = load_tokenizer(folder), load(folder, mesh, args.experts)

    prompt = list(tokenizer.encode(os.fsencode(args.prompt).decode(errors="replace")).ids)
    room = len(model.position.weight)
    if not prompt:
        scripting.fail("--prompt is empty; give some text to continue")
    if len(prompt) + max(args.tokens - 1, 0) > room:
        scripting.fail(f"{len(prompt)} tokens of prompt and {args.tokens} more exceed the model's {room} positions")
    training_ids = list(tokenizer.encode(text).ids)
    if args.finetune and len(training_ids) < 2:
        scripting.fail(f"{str(args.finetune)!r} is {'too short' if text else 'empty'}: it needs at least 2 tokens")

    with scripting.JsonLog(args.log) as log:
        if args.finetune:
            losses = itertools.islice(finetune(model, training_ids, mesh, args.lr, args.seed), args.steps)
            with scripting.Progress(losses, "fine-tuning", total=args.steps) as bar:
                for step, loss in enumerate(bar, start=1):
                    bar.report(f"loss {loss:.3f}")
                    log.write(step=step, loss=loss)
        result = generate(model, prompt, args.tokens)
        continuation = tokenizer.decode(result["greedy_ids"], skip_special_tokens=False)
        log.write(**result, greedy_text=continuation)
    if sw.get_rank() == 0:
        print(scripting.printable(continuation))


if __name__ == "__main__":
    main()
