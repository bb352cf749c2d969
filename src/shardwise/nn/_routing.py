"""How a mixture of experts turns its gate's logits into choices and their weights."""

import math
from numbers import Integral, Real
from typing import NamedTuple

from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor
from shardwise.nn import functional as F

_SCORES = ("softmax", "sigmoid")


class Routing(NamedTuple):
    """The arguments of `MoE` that have these names."""

    score: str = "softmax"
    normalize: bool | None = None
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def check(self, experts: int, top_k: int) -> None:
        if self.score not in _SCORES:
            raise ValueError(f"score must be one of {_SCORES}, got {self.score!r}")
        if self.normalize not in (None, True, False):
            raise ValueError(f"normalize must be True, False or None, got {self.normalize!r}")
        if not isinstance(self.scale, Real) or not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be a positive number, got {self.scale!r}")
        if experts % self.groups:
            raise ValueError(f"groups must divide num_experts, got {self.groups}")
        if not isinstance(self.top_groups, Integral) or not 1 <= self.top_groups <= self.groups:
            raise ValueError(f"top_groups must be from 1 to groups, which is {self.groups}; got {self.top_groups!r}")
        if self.top_groups * (experts // self.groups) < top_k:
            raise ValueError(
                f"{self.top_groups} of {self.groups} groups hold fewer than top_k experts; raise top_groups"
            )

    def choose(self, logits: Tensor, top_k: int, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights before `scale`, and the choices, each [..., k]."""
        normalizes = top_k > 1 if self.normalize is None else self.normalize
        # The softmax of the chosen logits is the same as their normalised scores, which may all have underflowed.
        from_logits = normalizes and self.score == "softmax"
        if bias is None and self.top_groups == self.groups:
            chosen, choices = ops.topk(logits if from_logits else self._scores(logits), top_k)
        else:
            scores = self._scores(logits)
            ranked = scores.detach() if bias is None else scores.detach() + bias
            _, choices = ops.topk(self._within_best_groups(ranked), top_k)
            chosen = ops.take_along_axis(logits if from_logits else scores, choices)
        if from_logits:
            return ops.softmax(chosen), choices
        return _normalized(chosen) if normalizes else chosen, choices

    def probabilities(self, logits: Tensor) -> Tensor:
        scores = self._scores(logits)
        return scores if self.score == "softmax" else _normalized(scores)

    def _scores(self, logits: Tensor) -> Tensor:
        return ops.softmax(logits) if self.score == "softmax" else logits.sigmoid()

    def _within_best_groups(self, ranked: Tensor) -> Tensor:
        """With minus infinity for the experts of the other groups."""
        if self.top_groups == self.groups:
            return ranked
        size = ranked.shape[-1] // self.groups
        grouped = ranked.reshape(*ranked.shape[:-1], self.groups, size)
        _, best = grouped.topk(min(size, 2))[0].sum(-1).topk(self.top_groups)
        allowed = F.one_hot(best, self.groups).sum(-2) > 0
        return ops.where(allowed[..., None], grouped, -math.inf).reshape(ranked.shape)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdims=True) + 1e-20)  # a sigmoid can underflow to 0
