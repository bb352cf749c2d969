"""The language model that every family is an instance of."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise import nn
from shardwise._functions.creation import full_like
from shardwise._functions.elementwise import where
from shardwise._functions.random import Generator
from shardwise._functions.shapes import concat
from shardwise._parallel.recompute import recompute
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.errors import describe, naming
from shardwise.core.tensor._tensor import Tensor, as_tensor
from shardwise.core.tensor.dtypes import arithmetic_dtype, as_array
from shardwise.models import _saving
from shardwise.models._decoder import Block, norm, rotary, scaled
from shardwise.models._description import Description
from shardwise.models._generation import Ids, Request, continuation
from shardwise.models._hub import StrPath
from shardwise.models._names import Naming
from shardwise.models._placements import placed_batch
from shardwise.nn import functional as F

_IGNORED = -100


class Output:
    """What a model returns.

    Attributes:
        loss: The mean cross-entropy of the labels over the global batch, or None without labels.
        moe_stats: The `nn.MoEStats` of each mixture of experts, in the order of the layers.
    """

    def __init__(self, logits: Callable[[], Tensor], loss: Tensor | None, moe_stats: list[nn.MoEStats]) -> None:
        self._logits, self.loss, self.moe_stats = logits, loss, moe_stats

    @cached_property
    def logits(self) -> Tensor:
        """[batch, seq, vocabulary]. With labels they are computed only if they are read, which every rank must do."""
        return self._logits()


class CausalLM(nn.Module):
    """A decoder that predicts each next token. Make one with `from_pretrained` or `from_config`.

    Attributes:
        config: Its sizes and features, as a `Config`.
        source: The hub id or the absolute folder that it was opened from, if any.
        revision: The commit on the hub that it was opened from, if any.
        folder: The local folder that has its tokenizer's files, if any.
        recompute: Set it to True to keep only each layer's input, and run the layer again in backward.
    """

    def __init__(self, description: Description) -> None:
        self.config = config = description.config
        self.source: str | None = None
        self.revision: str | None = None
        self.folder: Path | None = description.folder
        self.recompute = False
        self.rope = rotary(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_positions = None if self.rope else nn.Embedding(config.max_position_embeddings, width)
        self.layers = nn.ModuleList(Block(config, layer, self.rope) for layer in range(config.num_hidden_layers))
        self.norm = norm(config)
        self.lm_head = None if config.tie_word_embeddings else nn.Linear(width, config.vocab_size, bias=False)
        self._description, self._naming = description, Naming.of(description.family)
        self._adapter: Any = None  # which add_lora and load_lora keep here
        self._shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}  # that its files can hold

    def forward(
        self,
        ids: Tensor | ArrayLike,
        *,
        attention_mask: Tensor | ArrayLike | None = None,
        position_ids: Tensor | ArrayLike | None = None,
        labels: Tensor | ArrayLike | None = None,
    ) -> Output:
        """Each argument is a tensor, or an array that is the same on every rank and that "dp" and "ep" then split.

        Args:
            ids: Integers [batch, seq].
            attention_mask: 0 for padding, which no token sees, and whose own logits mean nothing.
            position_ids: By default they count from 0. Where they start at 0 again, a packed document begins, which
                sees none of the others.
            labels: The tokens to predict, lined up with `ids`: the shift happens inside. Those that are -100 are left
                out, and so are those that follow padding.
        """
        with naming("CausalLM", ids=ids, attention_mask=attention_mask, position_ids=position_ids, labels=labels):
            tokens = self._batch("ids", ids)
            real = segment_ids = None
            positions = as_tensor(np.arange(tokens.shape[1]), device=tokens.device)
            if attention_mask is not None:
                real = self._batch("attention_mask", attention_mask, tokens) != 0
                segment_ids = where(real, 0, -1)
            if position_ids is None:
                self._require_room(tokens.shape[1])
            else:
                positions = self._batch("position_ids", position_ids, tokens)
                starts = positions == 0
                segment_ids = starts.cumsum(1) if real is None else where(real, (starts & real).cumsum(1), -1)
            targets = None if labels is None else _targets(self._batch("labels", labels, tokens), real)
        hidden, stats = self._decode(tokens, positions, segment_ids, real)
        hidden = self.norm(hidden)
        if targets is None:
            logits = self._logits(hidden)
            return Output(lambda: logits, None, stats)
        loss = F.linear_cross_entropy(hidden, self._head(), targets, logit_scale=self.config.logit_scale)
        return Output(self._deferred_logits(hidden), loss, stats)

    def generate(
        self,
        ids: Tensor | ArrayLike,
        *,
        attention_mask: Tensor | ArrayLike | None = None,
        max_new_tokens: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Sequence[int] | EllipsisType | None = ...,
        generator: Generator | None = None,
    ) -> NDArray[np.int64]:
        """The prompts followed by their new tokens, as an array on every rank. It uses no dropout and no gradients.

        Args:
            ids: The prompts, [batch, seq]. Pad shorter ones on the left.
            attention_mask: 0 for that padding.
            max_new_tokens: It stops after this many, or when every row has ended.
            temperature: Divides the logits before a token is drawn. At 0 the likeliest is taken.
            top_k: Draw only among this many of the likeliest tokens, and any that tie with them.
            top_p: Then draw only among the fewest tokens whose probabilities add up to this.
            eos_token_id: The token or tokens that end a row, which is then filled with the padding token. By default
                they are the model's, and with None no row ends.
            generator: For the draws, which are the same on any layout. By default `sw.default_generator`.
        """
        with naming("generate", ids=ids, attention_mask=attention_mask):
            request = Request(ids, attention_mask, max_new_tokens, temperature, top_k, top_p, eos_token_id, generator)
            steps = self._continuation(request)
        return np.column_stack([request.prompt, *steps])

    def stream(
        self,
        ids: Tensor | ArrayLike,
        *,
        attention_mask: Tensor | ArrayLike | None = None,
        max_new_tokens: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Sequence[int] | EllipsisType | None = ...,
        generator: Generator | None = None,
    ) -> Iterator[NDArray[np.int64]]:
        """As `generate`, but yields each step's new tokens [batch] at once. All ranks must stop at the same step."""
        with naming("stream", ids=ids, attention_mask=attention_mask):
            request = Request(ids, attention_mask, max_new_tokens, temperature, top_k, top_p, eos_token_id, generator)
            return self._continuation(request)

    def save_pretrained(self, folder: StrPath, *, max_shard_bytes: int = _saving.SHARD_BYTES) -> None:
        """Write the weights, the config and the source's tokenizer files, in the format of transformers.

        Every rank calls it, and rank 0 writes one tensor at a time. Weights of more than `max_shard_bytes` go into
        several files with an index. A model that is in `folder` already stays whole until the new one replaces it, and
        other files there are kept.
        """
        _saving.save_model(self, folder, max_shard_bytes)

    def _decode(
        self,
        ids: Tensor,
        positions: Tensor,
        segment_ids: Tensor | None,
        real: Tensor | None,
        caches: Sequence[nn.KVCache] | None = None,
    ) -> tuple[Tensor, list[nn.MoEStats]]:
        """The residual stream after the last layer."""
        x, table, routing = self._embed(ids, positions), self.rope(positions) if self.rope else None, []
        for number, layer in enumerate(self.layers):
            arguments = x, table, segment_ids, real, caches[number] if caches else None
            x, stats = recompute(layer, *arguments) if self.recompute else layer(*arguments)
            routing += [] if stats is None else [stats]
        return x, routing

    def _embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        config, dtype = self.config, arithmetic_dtype(self.embed_tokens.weight.dtype)
        x = F.embedding(ids, self.embed_tokens.weight, dtype=dtype)
        if config.padding_row is not None and x.requires_grad:
            x = where(ids[..., None] == config.padding_row % config.vocab_size, x.detach(), x)
        x = scaled(x, config.embedding_multiplier)
        if self.embed_positions is not None:
            x = x + F.embedding(positions, self.embed_positions.weight, dtype=dtype)
        return F.dropout(x, config.embedding_dropout) if config.embedding_dropout and self.training else x

    def _head(self) -> Tensor:
        return self.embed_tokens.weight.T if self.lm_head is None else self.lm_head.weight

    def _logits(self, normed: Tensor) -> Tensor:
        return F.linear(scaled(normed, self.config.logit_scale), self._head())

    def _deferred_logits(self, normed: Tensor) -> Callable[[], Tensor]:
        weight = (self.lm_head or self.embed_tokens).weight
        version = weight._version

        def logits() -> Tensor:
            if weight._version != version:
                raise RuntimeError("logits: with labels they are computed when first read; read them before step()")
            return self._logits(normed)

        return logits

    def _continuation(self, request: Request) -> Iterator[Ids]:
        self._require_room(request.longest)
        caches = [nn.KVCache() for _ in self.layers]

        @no_grad()
        def next_logits(ids: Ids, positions: Ids, segment_ids: Ids | None) -> NDArray[np.floating]:
            segments = None if segment_ids is None else self._placed(segment_ids)
            where_to = self._placed(positions) if positions.ndim == 2 else as_tensor(positions, device=self._device)
            training = [module for module in self.modules() if module.training] if self.training else []
            try:
                for module in training:
                    module.training = False
                hidden, _ = self._decode(self._placed(ids), where_to, segments, None, caches)
            finally:
                for module in training:
                    module.training = True
            return self._logits(self.norm(hidden[:, -1])).numpy()

        return continuation(request, self.config, next_logits)

    def _batch(self, name: str, value: Tensor | ArrayLike, ids: Tensor | None = None) -> Tensor:
        batch = value if isinstance(value, Tensor) else as_array(value)
        if name == "position_ids" and ids is not None and batch.shape in (ids.shape[1:], (1, ids.shape[1])):
            batch = full_like(ids, 0) + batch
        if batch.dtype.kind not in "iu" and name != "attention_mask":
            raise TypeError(f"{name} must be integers, got {describe(batch)}")
        if batch.ndim != 2 or not batch.shape[1] or (ids is not None and batch.shape != ids.shape):
            raise ValueError(f"{name} must {'be [batch, seq] with a token' if ids is None else 'be shaped like ids'}")
        batch = batch if batch.dtype.kind != "u" else batch.astype(np.int64)
        return batch if isinstance(batch, Tensor) else self._placed(batch)

    def _placed(self, batch: NDArray[np.generic]) -> Tensor:
        return placed_batch(batch, self.embed_tokens.weight)

    @property
    def _device(self) -> str:
        return self.embed_tokens.weight.device

    def _require_room(self, length: int) -> None:
        if self.embed_positions is not None and length > self.config.max_position_embeddings:
            raise ValueError(f"{length} tokens exceed the model's {self.config.max_position_embeddings} positions")


def _targets(labels: Tensor, real: Tensor | None) -> Tensor:
    """What each position predicts. Shifting these, and not the hidden states, copies less and keeps the shapes."""
    shifted = concat([labels[:, 1:], full_like(labels[:, :1], _IGNORED)], 1)
    return shifted if real is None else where(real, shifted, _IGNORED)
