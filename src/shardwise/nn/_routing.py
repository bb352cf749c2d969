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

    def choose(self, logits: Tensor, top_k: int, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The weights [..., k] before `scale`, the choices [..., k] and the scores [..., experts]."""
        scores = F.softmax(logits) if self.score == "softmax" else logits.sigmoid()
        ranked = scores.detach() if bias is None else scores.detach() + bias
        if self.top_groups < self.groups:
            ranked = self._within_best_groups(ranked)
        _, choices = ranked.topk(top_k)
        normalizes = top_k > 1 if self.normalize is None else self.normalize
        if normalizes and self.score == "softmax":  # from the logits, since all the chosen scores may have underflowed
            return F.softmax(ops.take_along_axis(logits, choices)), choices, scores
        weights = ops.take_along_axis(scores, choices)
        return _normalized(weights) if normalizes else weights, choices, scores

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores if self.score == "softmax" else _normalized(scores)

    def _within_best_groups(self, ranked: Tensor) -> Tensor:
        """With minus infinity for the experts of the other groups."""
        size = ranked.shape[-1] // self.groups
        grouped = ranked.reshape(*ranked.shape[:-1], self.groups, size)
        _, best = grouped.topk(min(size, 2))[0].sum(-1).topk(self.top_groups)
        allowed = F.one_hot(best, self.groups).sum(-2) > 0
        return ops.where(allowed[..., None], grouped, -math.inf).reshape(ranked.shape)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdims=True) + 1e-20)  # a sigmoid can underflow to 0
