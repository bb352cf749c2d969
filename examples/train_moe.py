"""Train a byte-level mixture-of-experts language model on a text file.

    python examples/train_moe.py                  # one process
    mpiexec -n 2 python examples/train_moe.py     # the same losses, with the batch and the experts split in two
    mpiexec -n 4 python examples/train_moe.py --mesh dp=2,ep=2 --zero 3     # the same again
    mpiexec -n 2 python examples/train_moe.py --device cuda                 # and again, on GPUs
    mpiexec -n 3 python examples/train_moe.py --checkpoint DIR --resume     # go on with a run that was stopped

The model is written as if for one process. All that makes it parallel is the two tables of placements.
"""

import argparse
import contextlib
import json
import math
import os
import re
import sys
import time
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple, NoReturn, TextIO

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import shardwise as sw
from shardwise import nn, optim
from shardwise.nn import functional as F

Bytes = NDArray[np.uint8]


class Size(NamedTuple):
    width: int
    heads: int
    hidden: int
    layers: int
    context: int
    batch: int


class Routing(NamedTuple):
    gate: str = "topk"
    capacity_factor: float | None = None


DROPLESS = Routing()
SIZES = {
    "tiny": Size(width=6, heads=2, hidden=5, layers=1, context=4, batch=3),  # for numba's CUDA simulator
    "small": Size(width=128, heads=4, hidden=256, layers=2, context=64, batch=16),
    "medium": Size(width=256, heads=4, hidden=512, layers=4, context=128, batch=16),
    "huge": Size(width=6144, heads=48, hidden=16384, layers=29, context=2048, batch=128),  # for `shardwise plan`
}
VOCABULARY, EXPERTS = 256, 8
BALANCE_WEIGHT, PEAK_RATE, MAX_NORM = 0.01, 3e-3, 1.0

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

SPEAKS = sw.get_rank() == 0  # every rank runs this whole file, and one of them does the talking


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
    def __init__(self, size: Size, routing: Routing) -> None:
        self.norm1, self.attention = nn.LayerNorm(size.width), Attention(size)
        self.norm2, self.moe = nn.LayerNorm(size.width), nn.MoE(size.width, size.hidden, EXPERTS, **routing._asdict())

    def forward(self, x: sw.Tensor) -> tuple[sw.Tensor, nn.MoEStats]:
        x = x + self.attention(self.norm1(x))
        mixed, stats = self.moe(self.norm2(x))
        return x + mixed, stats


class LanguageModel(nn.Module):
    """Maps bytes [batch, length] to the logits of each next byte, and each layer's routing statistics."""

    def __init__(self, size: Size, routing: Routing = DROPLESS) -> None:
        self.token = nn.Embedding(VOCABULARY, size.width)
        self.position = nn.Embedding(size.context, size.width)
        self.blocks = nn.ModuleList(Block(size, routing) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False)

    @property
    def device(self) -> str:
        return self.head.weight.device

    def forward(self, ids: sw.Tensor) -> tuple[sw.Tensor, list[nn.MoEStats]]:
        x = self.token(ids) + self.position.weight[: ids.shape[1]]
        routing = []
        for block in self.blocks:
            x, stats = block(x)
            routing.append(stats)
        return self.head(self.norm(x)), routing


def on(mesh: sw.ProcessMesh, splits: dict[str, Any]) -> list[Any]:
    """A placement for each axis that the mesh has."""
    return [splits.get(axis, sw.Replicate()) for axis in mesh.dim_names]


def build(size: Size, mesh: sw.ProcessMesh, routing: Routing = DROPLESS) -> LanguageModel:
    placements = {pattern: on(mesh, splits) for pattern, splits in PARAMETER_SPLITS.items()}
    return sw.shard_layer(LanguageModel(size, routing), mesh, placements)


def place(windows: Bytes, mesh: sw.ProcessMesh, device: str = "cpu") -> list[sw.Tensor]:
    """Windows of text as the inputs, and the bytes that follow them."""
    parts = windows[:, :-1], windows[:, 1:]
    return [sw.shard_tensor(part, mesh, on(mesh, BATCH_SPLITS), device=device) for part in parts]


def training_loss(logits: sw.Tensor, routing: list[nn.MoEStats], targets: sw.Tensor) -> sw.Tensor:
    return F.cross_entropy(logits, targets) + BALANCE_WEIGHT * sum(stats.balance_loss for stats in routing)


def train_step(model: LanguageModel, optimizer: optim.AdamW, ids: sw.Tensor, targets: sw.Tensor) -> dict[str, Any]:
    """Returns the loss, and how many choices of experts were dropped."""
    logits, routing = model(ids)
    loss = training_loss(logits, routing, targets)
    loss.backward()
    optim.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return {"loss": loss.item(), "dropped": sum(stats.dropped.item() for stats in routing)}


class Training:
    """Steps on random windows of `text`, and all that it takes to go on with them in another job."""

    def __init__(self, model: LanguageModel, text: Bytes, mesh: sw.ProcessMesh, arguments: argparse.Namespace) -> None:
        self.model, self.mesh, self.size, self.steps_done = model, mesh, SIZES[arguments.size], 0
        self.windows = np.lib.stride_tricks.sliding_window_view(text, self.size.context + 1)
        self.batches = np.random.default_rng(arguments.seed)
        self.optimizer = optim.AdamW(model.parameters(), lr=PEAK_RATE)
        if arguments.zero:
            sw.shard_optimizer(self.optimizer, ZERO_STAGES[arguments.zero]("dp" if "dp" in mesh.dim_names else "ep"))
        warmup_steps = math.ceil(arguments.steps / 20)
        self.schedule = optim.CosineSchedule(
            self.optimizer, arguments.steps, warmup_steps=warmup_steps, final_factor=0.1
        )
        self.losses: list[float] = []  # of the steps so far, those of earlier jobs too
        self.settings = {name: vars(arguments)[name] for name in ("size", "seed", "gate", "capacity_factor")}
        self.settings["data"] = zlib.crc32(text)

    def step(self) -> dict[str, Any]:
        batch = self.windows[self.batches.integers(len(self.windows), size=self.size.batch)]
        figures = train_step(self.model, self.optimizer, *place(batch, self.mesh, self.model.device))
        self.schedule.step()
        self.steps_done += 1
        self.losses.append(figures["loss"])
        return {"step": self.steps_done, **figures}

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
            "random": sw.default_generator,
            "batches": self.batches.bit_generator.state,
            "step": self.steps_done,
            "losses": self.losses,
            "settings": self.settings,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The objects in `state` have been loaded already."""
        if changed := [name for name, value in self.settings.items() if state["settings"][name] != value]:
            raise ValueError(f"the checkpoint is of a run with another --{changed[0].replace('_', '-')}")
        self.batches.bit_generator.state, self.steps_done = state["batches"], state["step"]
        self.losses = state.get("losses", [])

    def save(self, folder: Path) -> None:
        try:
            sw.save_state_dict(self, folder)
        except (OSError, ValueError) as error:
            fail(str(error))

    def resume(self, folder: Path) -> None:
        try:
            sw.load_state_dict(self, folder)
        except (OSError, KeyError, TypeError, ValueError) as error:
            fail(f"--resume: {error}")


def train(training: Training, arguments: argparse.Namespace, log: TextIO) -> bool:
    """Returns whether it came to the end, and was not told to stop."""
    folder, tokens = arguments.checkpoint, training.size.batch * training.size.context
    progress = tqdm(
        desc="training",
        total=arguments.steps,
        initial=training.steps_done,
        unit="step",
        mininterval=0.5,
        disable=not SPEAKS,
    )
    with progress, sw.StopSignal() if folder else contextlib.nullcontext() as stop:
        progress.set_postfix_str("the first run compiles kernels")
        while training.steps_done < arguments.steps:
            start, figures = time.perf_counter(), training.step()
            rate = tokens / (time.perf_counter() - start)
            progress.set_postfix_str(
                f"loss {figures['loss']:.3f}, {figures['dropped']} dropped, {rate:,.0f} tokens/s", False
            )
            progress.update()
            print(json.dumps(figures), file=log)
            stopping = stop is not None and stop.received()
            if folder and (
                stopping or figures["step"] % arguments.save_every == 0 or figures["step"] == arguments.steps
            ):
                training.save(folder)
            if stopping:
                return False
    return True


@sw.no_grad()
def evaluate(model: LanguageModel, text: Bytes, size: Size, mesh: sw.ProcessMesh) -> tuple[float, NDArray[np.float64]]:
    """The cross-entropy of every byte of `text` but the first; and by layer, the shares served and then dropped."""
    full = np.lib.stride_tricks.sliding_window_view(text, size.context + 1)[:: size.context]
    rest = text[None, len(full) * size.context :]
    batches = [full[start : start + size.batch] for start in range(0, len(full), size.batch)]
    total, load = 0.0, np.zeros((size.layers, EXPERTS + 1))
    for windows in tqdm(batches + [rest] * (rest.size > 1), "validating", leave=False, disable=not SPEAKS):
        ids, targets = place(windows, mesh, model.device)
        logits, routing = model(ids)
        total += F.cross_entropy(logits, targets).item() * targets.size
        load += [[*stats.tokens_per_expert.tolist(), stats.dropped.item()] for stats in routing]
    return total / (len(text) - 1), load / load.sum(axis=1, keepdims=True)


@sw.no_grad()
def generate(model: LanguageModel, prompt: Bytes, length: int, seed: int, temperature: float = 0.8) -> bytes:
    """Continue `prompt`, a byte at a time, through a window of the prompt's length."""
    text, rng = list(prompt.tobytes()), np.random.default_rng(seed)
    for _ in range(length):
        logits, _ = model(sw.tensor([text[-len(prompt) :]], device=model.device))
        scores = logits[0, -1].numpy() / temperature
        text.append(int(np.argmax(scores + rng.gumbel(size=VOCABULARY))))  # a draw from softmax(scores)
    return bytes(text[len(prompt) :])


def report(val_loss: float, load: NDArray[np.float64], sample: bytes) -> None:
    print(f"val_loss {val_loss:.4f} nats a byte\n\nload per expert")
    for layer, (*shares, dropped) in enumerate(load):
        print(f"  layer {layer}:", *(f"{share:6.1%}" for share in shares), f"  dropped {dropped:.1%}")
    # A model can emit any byte, and neither a terminal's control codes nor its encoding should be put to the test.
    text = "".join(
        c if c.isprintable() or c in "\n\t" else "?" for c in sample.decode(errors="replace").replace("\r", "")
    )
    print("\nsample\n" + text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def plot(training: Training, val_loss: float, load: NDArray[np.float64], path: Path) -> None:
    from matplotlib.figure import Figure  # only here, since it takes as long to import as the first step does to run

    figure = Figure(figsize=(11, 4), layout="constrained")
    curve, bars = figure.subplots(1, 2)
    steps = range(training.steps_done - len(training.losses) + 1, training.steps_done + 1)
    curve.plot(steps, training.losses, label="training, with the balance loss")
    curve.axhline(val_loss, color="black", linestyle=":", label="validation, at the end")
    curve.set(title="loss", xlabel="step", ylabel="nats a byte")
    width = 0.8 / len(load)
    for layer, shares in enumerate(load):
        bars.bar(np.arange(EXPERTS + 1) - 0.4 + (layer + 0.5) * width, 100 * shares, width, label=f"layer {layer}")
    bars.axhline(100 / EXPERTS, color="black", linestyle=":", label="even")
    bars.set_xticks(range(EXPERTS + 1), [*map(str, range(EXPERTS)), "dropped"])
    bars.set(title="load in validation", xlabel="expert", ylabel="% of the choices")
    curve.legend()
    bars.legend()
    figure.savefig(path)


def fail(message: str) -> NoReturn:
    """For a fault that every rank finds for itself: all of them leave, and one says why."""
    sys.exit(f"train_moe.py: error: {message}" if SPEAKS else 1)


def read_text(path: Path | None, context: int) -> tuple[Bytes, Bytes]:
    """The first 90% of the text, to train on, and the last 10%, to validate on."""
    if path and path.exists() and not path.is_file():  # every rank reads it, which a pipe would not allow
        fail(f"{str(path)!r} is not a regular file")
    try:
        data = "\n".join(topics.values()).encode() if path is None else path.read_bytes()
    except OSError as error:
        fail(f"cannot read {str(path)!r}: {error.strerror}")
    needed = 10 * (context + 1)
    if len(data) < needed:
        fail(f"{str(path)!r} is {'too short' if data else 'empty'}: it has {len(data)} bytes, and needs {needed}")
    text = np.frombuffer(data, np.uint8)
    cut = len(text) * 9 // 10
    return text[:cut], text[cut:]


def open_log(path: Path | None, data: Path | None, steps_done: int) -> TextIO:
    """After the lines of the steps that are done, if it has them."""
    try:
        if path and data and path.exists() and path.samefile(data):
            fail(f"--log would overwrite the training text, {str(path)!r}")
        if path:
            path.open("a").close()  # on every rank, so that all of them find out
        kept = path.read_bytes().splitlines(keepends=True) if path and SPEAKS and steps_done and path.is_file() else []
        log = open(path if path and SPEAKS else os.devnull, "w", buffering=1)  # noqa: SIM115  (the caller closes it)
        steps = (re.fullmatch(rb'{"step": (\d{1,18}),[ -~]*}\n', line) for line in kept)
        log.writelines(found[0].decode() for found in steps if found and int(found[1]) <= steps_done)
        return log
    except OSError as error:
        fail(f"cannot write {str(path)!r}: {error.strerror}")


def require_plottable(path: Path, others: list[Path | None]) -> None:
    """Checked before the training, and without emptying an earlier plot."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        fail(f"--plot {str(path)!r} must end in .png, .svg or .pdf")
    if any(other and other.resolve() == path.resolve() for other in others):
        fail("--plot would overwrite the file of --data or --log")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        fail(f"--plot: cannot write {str(path)!r}")


def make_mesh(spelling: str, zero: int) -> sw.ProcessMesh:
    """From such as "dp=2,ep=-1", where -1 takes the ranks that are left."""
    entries = [re.fullmatch(r"\s*(dp|ep|sp|tp)\s*=\s*(-?\d{1,9})\s*", entry) for entry in spelling.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) < len(entries):
        fail(f"--mesh {spelling!r} must give sizes to some of dp, ep, sp and tp, each once, as in dp=2,ep=2")
    if zero and not sizes.keys() & {"dp", "ep"}:
        fail("--zero needs an axis that splits the batch; add dp or ep to --mesh")
    try:
        return sw.init_mesh(**sizes)
    except ValueError as error:
        fail(f"--mesh: {error}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FILE", help="any text (default: Python's language reference)")
    parser.add_argument("--size", choices=SIZES, default="small", help="the model's size (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=400, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for weights, batches and sample (default: %(default)s)")
    parser.add_argument(
        "--log", type=Path, metavar="FILE", help="JSON lines: each step's loss and drops, then val_loss"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the whole run's losses and the experts' load: PNG, SVG or PDF"
    )
    parser.add_argument("--mesh", default="ep=-1", help="sizes of the axes dp, ep, sp and tp (default: %(default)s)")
    parser.add_argument(
        "--zero",
        type=int,
        choices=range(4),
        nargs="?",
        const=3,
        default=0,
        help="ZeRO stage (alone: 3), along dp, or else ep",
    )
    parser.add_argument("--gate", choices=("topk", "switch", "gshard"), default="topk", help="(default: %(default)s)")
    parser.add_argument(
        "--capacity-factor", type=float, metavar="F", help="an expert serves F times an even share (default: all)"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="(default: %(default)s)")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save there now and then, and on SIGTERM")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS", help="(default: %(default)s)")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint, on any mesh")
    arguments = parser.parse_args()
    if arguments.save_every < 1 or (arguments.resume and not arguments.checkpoint):
        fail("--save-every must be positive, and --resume needs --checkpoint")
    if arguments.checkpoint and not arguments.resume and os.path.exists(arguments.checkpoint / "manifest.json"):
        fail(f"{str(arguments.checkpoint)!r} holds a checkpoint; add --resume, or choose another folder")
    if arguments.capacity_factor is not None and not 0 < arguments.capacity_factor < math.inf:
        fail("--capacity-factor must be a positive number")
    if arguments.steps < 0 or arguments.seed < 0:
        fail("--steps and --seed must not be negative")
    if arguments.plot:
        require_plottable(arguments.plot, [arguments.data, arguments.log])
    return arguments


def main() -> None:
    arguments = parse_arguments()
    size, seed = SIZES[arguments.size], arguments.seed
    training_text, validation_text = read_text(arguments.data, size.context)

    sw.manual_seed(seed)
    mesh = make_mesh(arguments.mesh, arguments.zero)
    model = build(size, mesh, Routing(arguments.gate, arguments.capacity_factor))
    try:
        model.to(arguments.device)
    except RuntimeError as error:
        fail(str(error))
    training = Training(model, training_text, mesh, arguments)
    if arguments.resume:
        training.resume(arguments.checkpoint)

    with open_log(arguments.log, arguments.data, training.steps_done) as log:
        if not train(training, arguments, log):
            if SPEAKS:
                print(f"stopped and saved after step {training.steps_done}; add --resume to go on")
            return
        val_loss, load = evaluate(model.eval(), validation_text, size, mesh)
        print(json.dumps({"val_loss": val_loss}), file=log)

    sample = generate(model, validation_text[: size.context], min(200, 4 * size.context), seed)
    if SPEAKS:
        report(val_loss, load, sample)
        if arguments.plot:
            plot(training, val_loss, load, arguments.plot)


if __name__ == "__main__":
    main()
