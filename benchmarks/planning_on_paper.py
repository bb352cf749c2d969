"""The planner beside published layouts, by dry runs alone: `python benchmarks/planning_on_paper.py [MODEL ...]`.

All weights train in bfloat16 under autocast, on one row of 4,096 tokens for each rank. The published layouts also use
pipelines, which the planner does not search, so each keeps its tensor and expert parallelism and splits the batch over
the other ranks. It then gets its fastest ZeRO stage and recomputation that fit, and with tensor parallelism, two
micro-batches.
"""

import itertools
import sys
import time
from typing import Any

import numpy as np

import shardwise as sw
from shardwise import models, optim
from shardwise._estimate.dry_run import dry_run
from shardwise._estimate.machine import Machine
from shardwise._planner.job import Job
from shardwise._planner.plan import plan_for
from shardwise._planner.search import HEADROOM

# Roughly an H800 in a machine of 8, with a network card of 400 Gbit/s for each.
MACHINE = Machine(400, 2500, 2000, 30, 5, 160, 10, 50, ranks_per_machine=8)
LIMIT, CONTEXT = 80 * 2**30, 4096


def config(
    kind: str, layers: int, width: int, hidden: int, heads: int, vocabulary: int, **others: Any
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
    return {"model_type": kind, "num_attention_heads": heads, "max_position_embeddings": CONTEXT, **sizes, **others}


MODELS = {  # the config, the published sizes of the inner axes, and the numbers of ranks to try
    "llama": (config("llama", 80, 8192, 28672, 64, 128256, num_key_value_heads=8), {"tp": 8}, (64, 2048)),
    "mixtral": (
        config(
            "mixtral", 32, 4096, 14336, 32, 32000, num_key_value_heads=8, num_local_experts=8, num_experts_per_tok=2
        ),
        {"ep": 8},
        (64, 512),
    ),
    "deepseek": (
        config("deepseek_v3", 61, 7168, 18432, 128, 129280, moe_intermediate_size=2048, n_group=8, topk_group=4),
        {"ep": 64},
        (512, 2048),
    ),
}


def loss_of(model: models.CausalLM, ids: Any) -> Any:
    with sw.autocast("bfloat16"):
        return model(ids, labels=ids).loss


def published(settings: dict[str, Any], axes: dict[str, int], ids: np.ndarray) -> tuple[float, str]:
    def train(stage: int, axis: str, recomputes: bool) -> None:
        mesh = sw.init_mesh(dp=-1, **axes)
        model = models.from_config(settings, mesh=mesh, dtype="bfloat16")
        model.recompute, optimizer = recomputes, optim.AdamW(model.parameters())
        sw.shard_optimizer(optimizer, getattr(sw, f"ShardingStage{stage}")(axis))
        splits, parts = {name: sw.Shard(0) for name in mesh.dim_names if name != "tp"}, 1 + ("tp" in axes)
        rows = sw.zeros((len(ids) // parts, CONTEXT), dtype=np.int64, mesh=mesh, placements=splits)
        for _ in range(2):
            for _ in range(parts):
                loss_of(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()

    found = [(np.inf, "does not fit")]
    for stage, recomputes in itertools.product((1, 2, 3), (True, False)):
        if recomputes or found[-1][1] == f"ZeRO {stage}, recomputed":  # or it cannot fit
            step = dry_run(lambda s=stage, r=recomputes: train(s, "dp", r), len(ids), 0, MACHINE)
            found += [(step.seconds, f"ZeRO {stage}" + ", recomputed" * recomputes)] * (
                HEADROOM * step.peak_bytes <= LIMIT
            )
    return min(found)


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        settings, axes, counts = MODELS[name]
        for ranks in counts:
            ids, start = np.broadcast_to(np.int64(0), (ranks, CONTEXT)), time.perf_counter()
            model = models.from_config(settings, dtype="bfloat16")
            job = Job(model, (ids,), lambda ids, model=model: loss_of(model, ids), optim.AdamW, MACHINE, ranks)
            plan = plan_for(job, None, LIMIT)
            print(f"\n{name} on {ranks} ranks, planned in {time.perf_counter() - start:.1f} s")
            print(str(plan).rpartition("for each rank\n")[2], flush=True)
            seconds, how = published(settings, axes, ids)
            print(f"published, {axes}, {how}: {seconds:.3g} s, or {seconds / plan.step_seconds:.2f}x the plan's time")


if __name__ == "__main__":
    main()
