"""Choosing tokens one after another. Every rank has all of a step's logits, and makes the same choice from them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise._functions.random import Generator, next_key
from shardwise.models._config import Config

Ids = NDArray[np.int64]
Scores = NDArray[np.floating]
# From new tokens, their positions and their segment ids to the logits [batch, vocabulary] of what follows them.
Step = Callable[[Ids, Ids, Ids | None], Scores]

_NUMBER = (int, float, np.number)


class Request:
    """The arguments of `generate`, checked."""

    count: int
    ends: list[int] | None  # None stands for the model's own
    _temperature: float
    _top_k: int | None
    _top_p: float | None
    _rng: np.random.Generator | None

    def __init__(
        self,
        ids: Any,
        mask: Any,
        count: int,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        ends: Any,
        generator: Generator | None,
    ) -> None:
        prompt = np.asarray(ids)
        if prompt.ndim != 2 or not prompt.size or prompt.dtype.kind not in "iu":
            raise ValueError("ids must be integers [batch, seq], with at least one token")
        self.prompt = prompt.astype(np.int64)
        self.real = np.ones(prompt.shape, bool) if mask is None else np.asarray(mask) != 0
        if self.real.shape != prompt.shape or not self.real[:, -1].all():
            raise ValueError("attention_mask must be shaped like ids, and every row end in a token; pad on the left")
        if not isinstance(count, int | np.integer) or count < 0:
            raise ValueError(f"max_new_tokens must be an integer that is not negative, got {count!r}")
        if not isinstance(temperature, _NUMBER) or not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {temperature!r}")
        if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
            raise ValueError(f"top_k must be a positive integer or None, got {top_k!r}")
        if top_p is not None and (not isinstance(top_p, _NUMBER) or not 0 < top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, or None; got {top_p!r}")
        self.ends = None if ends is ... else np.ravel([] if ends is None else ends).tolist()
        if not all(type(token) is int for token in self.ends or ()):
            raise TypeError(f"eos_token_id must be an integer, a list of them or None; got {ends!r}")
        self.count, self._temperature, self._top_k, self._top_p = count, temperature, top_k, top_p
        self._rng = np.random.default_rng(next_key(generator)) if temperature else None

    @property
    def longest(self) -> int:
        """The most tokens of a row that the model reads. It never reads the last that it makes."""
        return int(self.real.sum(1).max()) + max(self.count - 1, 0)

    def choose(self, logits: Scores) -> Ids:
        best = logits.max(-1, keepdims=True)
        if not np.isfinite(best).all():
            raise FloatingPointError("generate: the logits are not finite; the weights are damaged, or have diverged")
        if self._rng is None:
            return logits.argmax(-1)
        with np.errstate(over="ignore"):
            scores = _truncated((logits - best).astype(np.float64) / self._temperature, self._top_k, self._top_p)
        # With Gumbel noise the largest is a draw from the softmax. Rounding changes it only if two all but tie.
        return (scores + self._rng.gumbel(size=scores.shape)).argmax(-1)


def continuation(request: Request, config: Config, step: Step) -> Iterator[Ids]:
    """Each step's tokens, until every row has ended."""
    ends = config.eos_token_ids if request.ends is None else request.ends
    filler = next(iter(ends), 0) if config.pad_token_id is None else config.pad_token_id
    ids, ended = request.prompt, np.zeros(len(request.prompt), bool)
    if request.real.all():
        positions, segment_ids = np.arange(ids.shape[1]), None
    else:
        positions, segment_ids = np.maximum(request.real.cumsum(1) - 1, 0), np.where(request.real, 0, -1)
    for _ in range(request.count):
        chosen = request.choose(step(ids, positions, segment_ids))
        yield np.where(ended, filler, chosen)
        ended |= np.isin(chosen, ends)
        if ended.all():
            return
        ids, positions = chosen[:, None], positions[..., -1:] + 1
        segment_ids = None if segment_ids is None else np.zeros_like(ids)


def _truncated(scores: Scores, top_k: int | None, top_p: float | None) -> Scores:
    """`scores`, whose largest in each row is 0, with minus infinity for the tokens that may not be drawn."""
    if top_k is not None and top_k < scores.shape[1]:
        scores = np.where(scores >= np.partition(scores, -top_k)[:, [-top_k]], scores, -np.inf)
    if top_p is not None and top_p < 1:
        order = np.argsort(-scores, kind="stable")
        weights = np.exp(np.take_along_axis(scores, order, 1))
        is_needed = np.empty(scores.shape, bool)
        np.put_along_axis(is_needed, order, weights.cumsum(1) - weights < top_p * weights.sum(1, keepdims=True), 1)
        scores = np.where(is_needed, scores, -np.inf)
    return scores
