"""Scaled dot-product attention on [..., sequence, features] arrays, which may be strided.

`box` locates `q` among all queries. Under a causal mask, the one at position i sees keys 0 to i.
"""

import math
from typing import Any

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array


def attend(q: Array, k: Array, v: Array, is_causal: bool, box: Any, out: Array) -> None:
    backend(out).attention.attend(q, k, v, *_reach_and_scale(q, k, is_causal, box), out)


def attend_grad(upstream: Array, q: Array, k: Array, v: Array, is_causal: bool, box: Any, *grads: Array) -> None:
    for summed in grads[1:]:
        summed.fill(0)
    backend(q).attention.attend_grad(upstream, q, k, v, *_reach_and_scale(q, k, is_causal, box), *grads)


def _reach_and_scale(q: Array, k: Array, is_causal: bool, box: Any) -> tuple[int, Any]:
    """The first is how many keys the first query sees."""
    return box.start[-2] + 1 if is_causal else k.shape[-2], q.dtype.type(1 / math.sqrt(max(q.shape[-1], 1)))
