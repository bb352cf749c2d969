"""How true the planner's predictions are, and how good its choices: `python benchmarks/planning.py [MBIT/S]`.

Two ranks train six models under the plan of `auto_shard`, and under hand-written ones. They share memory, or given a
rate, a link of that speed (see `network.py`). A machine's speeds drift, so they are measured anew for each plan.
For the predictions that are compared, that measurement takes turns with the steps.
"""

import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import measure
import network
import numpy as np

ROUNDS = 5


class Case(NamedTuple):
    build: Callable[[], Any]
    loss: Callable[..., Any]  # of the model and the inputs
    inputs: tuple[np.ndarray, ...]
    by_hand: dict[str, tuple[dict[str, int], int | None]]  # the dimensions to split, of parameters and of the inputs


def cases() -> dict[str, Case]:
    import run_shardwise

    from shardwise import models, nn

    rng, example = np.random.default_rng(0), run_shardwise.train_moe

    def mlp(width: int, rows: int) -> Case:
        def build() -> Any:
            layers = ((nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(4))
            return nn.Sequential(*(nn.Sequential(*block) for block in layers))

        tp = {"*.0.weight": 1, "*.0.bias": 0, "*.2.weight": 0}
        x = rng.standard_normal((rows, width), np.float32)
        return Case(build, lambda model, x: model(x).square().mean(), (x,), {"dp": ({}, 0), "tp": (tp, None)})

    def llama(width: int, layers: int, vocabulary: int, batch: int, context: int) -> Case:
        config = {"model_type": "llama", "hidden_size": width, "intermediate_size": 3 * width, "vocab_size": vocabulary}
        config |= {"num_hidden_layers": layers, "num_attention_heads": 4}
        tp = {"embed_tokens.*": 0, "*.o_proj.*": 0, "*.down_proj.*": 0, "*_proj.*": 1, "lm_head.*": 1}
        by_hand = {"dp": ({}, 0), "tp": (tp, None), "sp": ({}, 1)}
        ids = rng.integers(vocabulary, size=(batch, context))
        return Case(lambda: models.from_config(config), lambda model, ids: model(ids, labels=ids).loss, (ids,), by_hand)

    size = example.Size(**measure.MOE_SIZES["medium"] | {"layers": 2, "batch": 8})
    tp = {name: splits["tp"].dim for name, splits in example.PARAMETER_SPLITS.items() if "tp" in splits}
    moe = Case(
        lambda: example.LanguageModel(size),
        lambda model, ids, targets: example.training_loss(*model(ids), targets),
        tuple(rng.integers(256, size=(2, size.batch, size.context))),
        {"dp": ({}, 0), "ep": ({"*.experts.*": 0}, 0), "tp": (tp, None)},
    )
    return {
        "wide MLP, tiny batch": mlp(512, 8),
        "narrow MLP, large batch": mlp(64, 16384),
        "dense transformer": llama(256, 4, 256, 8, 128),
        "MoE": moe,
        "huge vocabulary": llama(128, 1, 32768, 4, 32),
        "long context": llama(128, 2, 256, 1, 2048),
    }


def as_rank() -> None:
    import shardwise as sw  # only here, since importing it starts MPI
    from shardwise import optim
    from shardwise._estimate import machine
    from shardwise._estimate import measure as calibration
    from shardwise._estimate.dry_run import dry_run
    from shardwise._estimate.resources import job_machine
    from shardwise.dist.comm.collectives import all_gather_json
    from shardwise.dist.runtime.world import current_transport

    mesh, found = sw.init_mesh(x=-1), {}

    def trainer(case: Case, model: Any, optimizer: Any, inputs: Any) -> Callable[[], None]:
        def step() -> None:
            case.loss(model, *inputs).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def by_hand(case: Case, style: str, stage: int) -> Callable[[], None]:
        sw.manual_seed(0)  # for the same loads of experts
        splits, dim = case.by_hand[style]
        model = sw.shard_layer(case.build(), mesh, {pattern: [sw.Shard(own)] for pattern, own in splits.items()})
        optimizer = sw.shard_optimizer(optim.AdamW(model.parameters()), sw.ShardingStage1("x") if stage else None)
        inputs = [sw.shard_tensor(x, mesh, None if dim is None else [sw.Shard(dim)]) for x in case.inputs]
        return trainer(case, model, optimizer, inputs)

    def planned(case: Case, limit: float | None, notes: dict[str, Any]) -> Callable[[], None]:
        sw.manual_seed(0)
        model, start = case.build(), time.perf_counter()
        plan = sw.auto_shard(model, mesh, *case.inputs, memory_limit=limit, loss_fn=lambda *x: case.loss(model, *x))
        notes.setdefault("planning_s", time.perf_counter() - start)
        notes |= {"plan": str(plan), "predicted_bytes": plan.peak_bytes}
        return trainer(case, model, plan.optimizer(optim.AdamW(model.parameters())), plan.shard_inputs(*case.inputs))

    def train(step: Callable[[], None]) -> None:
        for _ in range(3):
            step()

    def train_anew(make: Callable[[], Callable[[], None]], planned_on: Any) -> None:
        """In a dry run, under the same plan."""
        current_transport.get().machine = planned_on
        train(make())

    def peak_bytes(make: Callable[[], Callable[[], None]]) -> int:
        step = make()  # whose weights are not made before it runs
        tracemalloc.start()
        train(step)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return max(all_gather_json(peak, "of peaks"))

    for name, case in cases().items():
        speeds = calibration.measure()
        if sw.get_rank() == 0:
            machine.record_speeds(speeds)
        rows: dict[str, dict[str, Any]] = {"auto": {}}
        makers = {"auto": partial(planned, case, None, rows["auto"])}
        for style, (_, dim) in case.by_hand.items():
            for stage in range(1 + (dim is not None)):
                label = style + " + ZeRO 1" * stage
                makers[label], rows[label] = partial(by_hand, case, style, stage), {}
        works = {key: make() for key, make in makers.items()} | dict(enumerate(calibration.workloads()))
        times = measure.in_turns(works, sw.barrier, ROUNDS)
        speeds = calibration.speeds_from([times.pop(key) / 1e3 for key in works if key not in makers])
        planned_on, now = job_machine(), replace(job_machine(), **speeds)
        for label, make in makers.items():
            step = dry_run(partial(train_anew, make, planned_on), mesh.size, 0, now)
            rows[label] |= {"ms": times[label], "predicted_ms": 1e3 * step.seconds, "predicted_bytes": step.peak_bytes}
        for label in ("auto", "dp"):
            rows[label]["bytes"] = peak_bytes(makers[label])
        limited = rows["auto, limited"] = {"limit": 0.7 * rows["dp"]["bytes"]}
        limited["bytes"] = peak_bytes(partial(planned, case, limited["limit"], limited))
        rows["auto"]["speeds"] = speeds
        found[name] = rows
    if sw.get_rank() == 0:
        measure.emit(found)


def report(found: dict[str, Any]) -> None:
    for name, rows in found.items():
        print(f"\n{name:<26}{'ms':>8}{'predicted':>11}{'MiB':>8}{'predicted':>11}")
        for label, row in rows.items():
            times = f"{row['ms']:>8.1f}{row['predicted_ms'] / row['ms'] - 1:>+11.0%}" if "ms" in row else " " * 19
            peaks = (
                f"{row['bytes'] / 2**20:>8.1f}{row['predicted_bytes'] / row['bytes'] - 1:>+11.0%}"
                if "bytes" in row
                else ""
            )
            print(f"  {label:<24}{times}{peaks}")
        auto, limited = rows["auto"], rows["auto, limited"]
        best = min(row["ms"] for label, row in rows.items() if "auto" not in label)
        print(
            f"  the plan takes {auto['ms'] / best:.2f}x the best time by hand, and {auto['planning_s']:.1f} s to find"
        )
        print(f"  with 70% of dp's peak as the limit, it uses {limited['bytes'] / limited['limit']:.0%} of that")
        print("   ", auto["speeds"])
        for row in (auto, limited):
            print("   ", row["plan"].partition("what the axes split\n")[2].splitlines()[0].strip())


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        as_rank()
    else:
        with tempfile.NamedTemporaryFile() as speeds:
            os.environ["SHARDWISE_MACHINE"], job = speeds.name, [__file__, "rank"]
            report(
                network.output_across(job, int(sys.argv[1])) if sys.argv[1:] else measure.output_of(job, measure.RANKS)
            )
