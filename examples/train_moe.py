"""Train a byte-level mixture-of-experts language model on a text file.

    python examples/train_moe.py                  # one process
    mpiexec -n 2 python examples/train_moe.py     # the same losses, with the batch and the experts split in two
    mpiexec -n 4 python examples/train_moe.py --mesh dp=2,ep=2 --zero 3     # the same again
    mpiexec -n 2 python examples/train_moe.py --device cuda                 # and again, on GPUs
    mpiexec -n 3 python examples/train_moe.py --checkpoint DIR --resume     # go on with a run that was stopped

The model is written as if for one process. All that makes it parallel is the two tables of placements.
"""

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import shardwise as sw
from shardwise import nn, optim, scripting
from shardwise.nn import functional as F


class Size(NamedTuple):
    width: int
    heads: int
    hidden: int
    layers: int
    context: int
    batch: int


SIZES = {
    "tiny": Size(width=6, heads=2, hidden=5, layers=1, context=4, batch=3),  # for numba's CUDA simulator
    "small": Size(width=128, heads=4, hidden=256, layers=2, context=64, batch=16),
    "medium": Size(width=256, heads=4, hidden=512, layers=4, context=128, batch=16),
    "huge": Size(width=6144, heads=48, hidden=16384, layers=29, context=2048, batch=128),  # for `shardwise plan`
}
VOCABULARY, EXPERTS = 256, 8
BALANCE_WEIGHT, PEAK_RATE, MAX_NORM, TEMPERATURE = 0.01, 3e-3, 1.0, 0.8

# What each mesh axis splits: dp is data parallelism, ep expert, sp sequence, and tp tensor.
BATCH_SPLITS = {"dp": sw.Shard(0), "ep": sw.Shard(0), "sp": sw.Shard(1), "tp": sw.Replicate()}
PARAMETER_SPLITS = {
    "token.weight": {"tp": sw.Shard(0)},
    "*.qkv.weight": {"tp": sw.Shard(1)},
    "*.qkv.bias": {"tp": sw.Shard(0)},
    "*.out.weight": {"tp": sw.Shard(0)},
    "*.experts.up_weight": {"ep": sw.Shard(0), "tp": sw.Shard(2)},
    "*.experts.up_bias": {"ep": sw.Shard(0), "tp": sw.Shard(1)},
    "*.experts.down_weight": {"ep": sw.Shard(0), "tp": sw.Shard(1)},
    "*.experts.down_bias": {"ep": sw.Shard(0)},
    "head.weight": {"tp": sw.Shard(1)},
}
ZERO_STAGES = {1: sw.ShardingStage1, 2: sw.ShardingStage2, 3: sw.ShardingStage3}


class Attention(nn.Module):
    def __init__(self, size: Size) -> None:
        self.heads = size.heads
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.out = nn.Linear(size.width, size.width)

    def forward(self, x: sw.Tensor) -> sw.Tensor:
        batch, length, _ = x.shape
        q, k, v = sw.split(self.qkv(x).reshape(batch, length, self.heads, -1).transpose(0, 2, 1, 3), 3, axis=-1)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(seen.transpose(0, 2, 1, 3).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, size: Size, **moe_options: Any) -> None:
        self.norm1, self.attention = nn.LayerNorm(size.width), Attention(size)
        self.norm2, self.moe = nn.LayerNorm(size.width), nn.MoE(size.width, size.hidden, EXPERTS, **moe_options)

    def forward(self, x: sw.Tensor) -> tuple[sw.Tensor, nn.MoEStats]:
        x = x + self.attention(self.norm1(x))
        mixed, stats = self.moe(self.norm2(x))
        return x + mixed, stats


class LanguageModel(nn.Module):
    def __init__(self, size: Size, **moe_options: Any) -> None:
        self.token = nn.Embedding(VOCABULARY, size.width)
        self.position = nn.Embedding(size.context, size.width)
        self.blocks = nn.ModuleList(Block(size, **moe_options) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False)

    def forward(self, ids: sw.Tensor) -> tuple[sw.Tensor, list[nn.MoEStats]]:
        """From bytes [batch, length] to the logits of each next byte, and each layer's routing statistics."""
        x = self.token(ids) + self.position.weight[: ids.shape[1]]
        routing = []
        for block in self.blocks:
            x, stats = block(x)
            routing.append(stats)
        return self.head(self.norm(x)), routing


def on(mesh: sw.ProcessMesh, splits: dict[str, Any]) -> list[Any]:
    """A placement for each axis that the mesh has."""
    return [splits.get(axis, sw.Replicate()) for axis in mesh.dim_names]


def build(size: Size, mesh: sw.ProcessMesh, **moe_options: Any) -> LanguageModel:
    placements = {pattern: on(mesh, splits) for pattern, splits in PARAMETER_SPLITS.items()}
    return sw.shard_layer(LanguageModel(size, **moe_options), mesh, placements)


def place(windows: np.ndarray, mesh: sw.ProcessMesh, device: str = "cpu") -> list[sw.Tensor]:
    """Windows of text as the inputs, and the bytes that follow them."""
    parts = windows[:, :-1], windows[:, 1:]
    return [sw.shard_tensor(part, mesh, on(mesh, BATCH_SPLITS), device=device) for part in parts]


def training_loss(logits: sw.Tensor, routing: list[nn.MoEStats], targets: sw.Tensor) -> sw.Tensor:
    return F.cross_entropy(logits, targets) + BALANCE_WEIGHT * sum(stats.balance_loss for stats in routing)


@sw.compile
def train_step(model: LanguageModel, optimizer: optim.AdamW, ids: sw.Tensor, targets: sw.Tensor) -> tuple[float, int]:
    """Returns the loss, and how many choices of experts were dropped."""
    logits, routing = model(ids)
    loss = training_loss(logits, routing, targets)
    loss.backward()
    optim.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), sum(stats.dropped.item() for stats in routing)


@sw.no_grad()
def evaluate(model: LanguageModel, batches: list[list[sw.Tensor]]) -> tuple[float, scripting.ExpertLoad]:
    total, load = 0.0, scripting.ExpertLoad()
    for ids, targets in scripting.Progress(batches, "validating", unit="batch", leave=False):
        logits, routing = model(ids)
        total += F.cross_entropy(logits, targets).item() * targets.size
        load.update(routing)
    return total / sum(targets.size for _, targets in batches), load


def parse_arguments() -> Namespace:
    parser = scripting.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="any text (default: Python's language reference)")
    add("--size", choices=SIZES, default="small", help="the model's size")
    add("--steps", type=int, default=400, help="optimizer steps")
    add("--seed", type=int, default=0, help="for weights, batches and sample")
    add("--prompt", type=os.fsencode, metavar="TEXT", help="how the sample starts (default: after validation text)")
    add("--log", type=Path, metavar="FILE", help="JSON lines: each step's loss and drops, then val_loss")
    add("--plot", type=Path, metavar="FILE", help="draw the whole run's losses and the experts' load: PNG, SVG or PDF")
    add("--mesh", default="ep=-1", help="sizes of the axes dp, ep, sp and tp")
    add("--zero", type=int, choices=range(4), nargs="?", const=3, help="ZeRO stage (alone: 3), along dp, or else ep")
    add("--gate", choices=("topk", "switch", "gshard"), default="topk", help="how a token chooses its experts")
    add("--capacity-factor", type=float, metavar="F", help="an expert serves F times an even share (default: all)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the model runs")
    add("--checkpoint", type=Path, metavar="DIR", help="save there now and then, and on SIGTERM")
    add("--save-every", type=int, default=100, metavar="STEPS", help="the steps between checkpoints")
    add("--resume", action="store_true", help="go on from the checkpoint, on any mesh")
    args = parser.parse_args()
    if args.steps < 0 or args.seed < 0:
        scripting.fail("--steps and --seed must not be negative")
    scripting.check_output("--log", args.log, keep=[args.data])
    scripting.check_output("--plot", args.plot, keep=[args.data, args.log], suffixes=(".png", ".svg", ".pdf"))
    return args


def main() -> None:
    args = parse_arguments()
    size, mesh = SIZES[args.size], scripting.parse_mesh(args.mesh, axes=BATCH_SPLITS)
    if args.zero and not {"dp", "ep"} & set(mesh.dim_names):
        scripting.fail("--zero needs an axis that splits the batch; add dp or ep to --mesh")
    corpus = scripting.Corpus(args.data, size.context, args.seed)

    sw.manual_seed(args.seed)
    moe_options = {"gate": args.gate, "capacity_factor": args.capacity_factor}
    with scripting.fail_on(ValueError, RuntimeError):  # such as a negative capacity, or no GPU
        model = build(size, mesh, **moe_options).to(args.device)
    optimizer = optim.AdamW(model.parameters(), lr=PEAK_RATE)
    if args.zero:
        sw.shard_optimizer(optimizer, ZERO_STAGES[args.zero]("dp" if "dp" in mesh.dim_names else "ep"))
    schedule = optim.CosineSchedule(optimizer, args.steps, warmup_steps=math.ceil(args.steps / 20), final_factor=0.1)

    # All that a later job needs to go on with this run, and the settings that it must share.
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "batches": corpus, "losses": []}
    settings = {"size": args.size, "seed": args.seed, **moe_options}
    run = scripting.Checkpointer(
        args.checkpoint, state, args.save_every, args.resume, settings, {"data": corpus.checksum}
    )

    with scripting.JsonLog(args.log, run.steps_done) as log:
        with run, scripting.Progress(desc="training", total=args.steps, initial=run.steps_done) as bar:
            bar.set_postfix_str("the first run compiles kernels")
            for step in range(run.steps_done + 1, args.steps + 1):
                ids, targets = place(corpus.random_batch(size.batch), mesh, args.device)
                loss, dropped = train_step(model, optimizer, ids, targets)
                schedule.step()
                state["losses"].append(loss)
                log.write(step=step, loss=loss, dropped=dropped)
                bar.report(f"loss {loss:.3f}, {dropped} dropped", tokens=ids.size)
                bar.update()
                run.step()
        batches = [place(windows, mesh, args.device) for windows in corpus.validation_batches(size.batch)]
        val_loss, load = evaluate(model.eval(), batches)
        log.write(val_loss=val_loss)

    prompt, length = args.prompt or corpus.validation[: size.context].tobytes(), min(200, 4 * size.context)
    options = {"context": size.context, "temperature": TEMPERATURE, "seed": args.seed, "device": args.device}
    sample = (args.prompt or b"") + bytes(scripting.generate(lambda ids: model(ids)[0], prompt, length, **options))
    if sw.get_rank() == 0:
        print(f"val_loss {val_loss:.4f} nats a byte\n\n{load}\n\nsample\n{scripting.printable(sample)}")
    scripting.plot_run(args.plot, state["losses"], last_step=run.steps_done, val_loss=val_loss, load=load)


if __name__ == "__main__":
    main()
