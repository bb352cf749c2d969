"""How evenly a model uses its experts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.nn import MoEStats


class ExpertLoad:
    """Adds up the routing of a model's `nn.MoE` layers over many batches. Printed, it is a table with a row a layer."""

    def __init__(self) -> None:
        self._counts: list[NDArray[np.int64]] = []  # by layer: the choices that each expert served, then the dropped

    def update(self, routing: Iterable[MoEStats]) -> None:
        """Count one batch, from the statistics that each layer returned for it. Nothing is communicated."""
        counts = [np.append(stats.tokens_per_expert.numpy(), stats.dropped.item()) for stats in routing]
        if self._counts and [*map(len, counts)] != [*map(len, self._counts)]:
            raise ValueError(
                "ExpertLoad.update: the layers or their experts differ from before; use one for each model"
            )
        self._counts = [*map(np.add, self._counts, counts)] if self._counts else counts

    @property
    def shares(self) -> list[NDArray[np.float64]]:
        """For each layer, the share of the tokens' choices that each expert served, and last the share dropped."""
        return [counts / max(counts.sum(), 1) for counts in self._counts]

    def __str__(self) -> str:
        lines = ["load per expert"]
        for layer, (*served, dropped) in enumerate(self.shares):
            lines.append(f"  layer {layer}: {' '.join(f'{share:6.1%}' for share in served)}   dropped {dropped:.1%}")
        return "\n".join(lines)

    def plot(self, axes: Any) -> None:
        """Draw the shares on Matplotlib `axes`, as a group of bars for each expert."""
        if len({*map(len, self._counts)}) != 1:
            raise ValueError("ExpertLoad.plot: it needs an update first, from layers with equally many experts")
        experts, width = len(self._counts[0]) - 1, 0.8 / len(self._counts)
        for layer, shares in enumerate(self.shares):
            axes.bar(np.arange(experts + 1) - 0.4 + (layer + 0.5) * width, 100 * shares, width, label=f"layer {layer}")
        axes.axhline(100 / experts, color="black", linestyle=":", label="even")
        axes.set_xticks(range(experts + 1), [*map(str, range(experts)), "dropped"])
        axes.set(xlabel="expert", ylabel="% of the choices")
        axes.legend()
