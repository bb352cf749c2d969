"""An output projection and its cross-entropy, as one op."""

import numpy as np

from shardwise.core import Tensor, composite, ops
from shardwise.plugins.nn.losses import Reduction

_LABELS = np.array([[-100, -100, -100], [3, 0, 1], [2, -100, 3]])


@composite(samples=[((3, 3, 5), (5, 4), _LABELS)])
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias) * logit_scale, targets)`."""
    logits = ops.linear(x, weight, bias) * logit_scale
    return ops.cross_entropy(logits, targets, None, ignore_index, reduction=reduction)


OPS = [linear_cross_entropy]
