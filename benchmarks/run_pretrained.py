"""Shardwise's side of the pretrained workloads, in plain user code with default settings. Run it under mpiexec."""

import measure
import numpy as np
from measure import Figures

import shardwise as sw
from shardwise import models, optim

rng = np.random.default_rng(0)


def lora() -> Figures:
    mesh = sw.init_mesh(dp=-1)
    model = models.from_pretrained(measure.MODEL, mesh=mesh)
    models.add_lora(model, rank=measure.LORA_RANK)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    model.train()

    @sw.compile
    def step() -> None:
        ids = sw.shard_tensor(rng.integers(measure.MODEL_VOCABULARY, size=measure.LORA_BATCH), mesh, [sw.Shard(0)])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return measure.per_token(step, np.prod(measure.LORA_BATCH)) | {"peak_mib": sum(on_each_rank(measure.peak_mib()))}


def generate() -> Figures:
    model = models.from_pretrained(measure.MODEL, mesh=sw.init_mesh(ep=1, tp=-1))  # as `shardwise generate` does
    prompt = rng.integers(measure.MODEL_VOCABULARY, size=(1, measure.PROMPT_TOKENS))
    figures = measure.per_token(
        lambda: model.generate(prompt, max_new_tokens=measure.NEW_TOKENS, eos_token_id=None), measure.NEW_TOKENS
    )
    share = sum(p.to_local().size * p.dtype.itemsize for p in model.parameters()) / 2**20
    peaks, allowed = on_each_rank(measure.peak_mib()), on_each_rank(1.2 * share + 400)
    return figures | {"peak_mib": sum(peaks), "rank_peak_mib": max(peaks), "allowed_mib": min(allowed)}


def on_each_rank(figure: float) -> list[float]:
    return sw.dtensor_from_local(sw.tensor([figure]), sw.init_mesh(all=-1), [sw.Shard(0)]).tolist()


if __name__ == "__main__":
    figures = measure.chosen(lora, generate)()
    if sw.get_rank() == 0:
        measure.emit(figures)
