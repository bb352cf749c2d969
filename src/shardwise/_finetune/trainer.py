"""A model's training step, and its validation loss."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise import models, optim
from shardwise._compile import compile
from shardwise._finetune.batches import Rows
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.tensor._tensor import Tensor
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.models._tokenizer import IGNORED
from shardwise.optim._zero import ShardingStage1, ShardingStage2, ShardingStage3, shard_optimizer

_MAX_NORM = 1.0
_ZERO_STAGES = {1: ShardingStage1, 2: ShardingStage2, 3: ShardingStage3}


@dataclass(frozen=True)
class Recipe:
    """What is trained, and how the work is divided. Only `lora` and `lr` bear on the losses."""

    lora: dict[str, Any] | None  # the arguments of `add_lora`, or None to train all weights
    lr: float
    mesh: ProcessMesh
    zero: int
    micro_batch: int  # rows on each rank
    recompute: bool
    merge: bool = False  # whether the adapter is merged as the result is written

    @property
    def rows_at_once(self) -> int:
        return self.micro_batch * math.prod(batch_axes(self.mesh).values())

    def __str__(self) -> str:
        sizes = ",".join(f"{axis}={size}" for axis, size in zip(self.mesh.dim_names, self.mesh.shape, strict=True))
        return f"--mesh {sizes} --zero {self.zero} --micro-batch {self.micro_batch}" + " --recompute" * self.recompute


def batch_axes(mesh: ProcessMesh) -> dict[str, int]:
    """The sizes of the axes that split a batch."""
    return {axis: size for axis, size in zip(mesh.dim_names, mesh.shape, strict=True) if axis in ("dp", "ep")}


class Trainer:
    """The model stays in eval mode, since dropout's draws would depend on how a batch is divided."""

    def __init__(self, model: models.CausalLM, recipe: Recipe) -> None:
        if recipe.lora is not None:
            models.add_lora(model, **recipe.lora)
        self.model, self.recipe = model.eval(), recipe
        model.recompute = recipe.recompute
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = optim.AdamW(self.weights.items(), lr=recipe.lr, weight_decay=0)
        axes = batch_axes(recipe.mesh)
        self._ways = math.prod(axes.values())
        if recipe.zero and self._ways > 1:
            shard_optimizer(self.optimizer, _ZERO_STAGES[recipe.zero](max(axes, key=axes.__getitem__)), model=model)

    @compile
    def step(self, batch: Rows) -> tuple[float, float]:
        """The mean loss of the batch's counted tokens, and its gradient's norm. Unless finite, nothing is updated."""
        mean = 0.0
        for part in batch.chunks(self.recipe.rows_at_once):
            # Weighted so, the parts add up to the whole batch's mean, however it is divided.
            term = self._loss(part) * (part.targets / batch.targets)
            term.backward()
            mean += term.item()
        norm = optim.clip_grad_norm_(self.weights.values(), _MAX_NORM).item()
        if math.isfinite(mean + norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return mean, norm

    def validate(self, parts: Iterable[Rows]) -> float:
        """The mean loss of all counted tokens."""
        with no_grad():
            losses, counts = zip(*[(self._loss(part).item(), part.targets) for part in parts], strict=True)
        return float(np.average(losses, weights=counts))

    def _loss(self, rows: Rows) -> Tensor:
        """Rows of padding are added, since the model would give every rank all of too few rows."""
        spare = ((0, -rows.size % self._ways), (0, 0))
        mask = np.pad(np.arange(rows.ids.shape[1]) < rows.filled[:, None], spare)  # so that no expert gets padding
        ids, positions = np.pad(rows.ids, spare), np.pad(rows.positions, spare)
        labels = np.pad(rows.labels, spare, constant_values=IGNORED)
        loss = self.model(ids, attention_mask=mask, position_ids=positions, labels=labels).loss
        assert loss is not None
        return loss
