"""Looking ids up in a table."""

import numpy as np

from shardwise.core import Tensor, composite
from shardwise.plugins.basic.gathering import looked_up, require_integers

_IDS = np.array([[4, 0, 4], [6, 2, 0]])


@composite(samples=[(_IDS, (7, 4)), (_IDS, (7, 4), True)])
def embedding(ids: Tensor, weight: Tensor, sparse: bool = False) -> Tensor:
    """Row `id` of `weight` for each of `ids`. A table that is split by row stays where it is.

    If `sparse`, the table's `.grad` is a `SelectedRows`.
    """
    require_integers(ids, name="ids")
    if weight.ndim != 2:
        raise ValueError("weight must be [count, width]")
    return looked_up(weight, [ids], 0, are_ids=True, sparse=sparse and weight.requires_grad)


OPS = [embedding]
