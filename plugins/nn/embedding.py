"""Looking ids up in a table."""

from typing import Any

import numpy as np

from shardwise.core import FLOATS, Tensor, as_dtype, composite
from shardwise.plugins.basic.gathering import looked_up, require_integers

_IDS = np.array([[4, 0, 4], [6, 2, 0]])


@composite(samples=[(_IDS, (7, 4)), (_IDS, (7, 4), True)])
def embedding(ids: Tensor, weight: Tensor, sparse: bool = False, dtype: Any = None) -> Tensor:
    """Row `id` of `weight` for each of `ids`. A table that is split by row stays where it is.

    If `sparse`, the table's `.grad` is a `SelectedRows`. The rows have the table's dtype, or else `dtype`.
    """
    require_integers(ids, name="ids")
    if weight.ndim != 2:
        raise ValueError("weight must be [count, width]")
    dtype = weight.dtype if dtype is None else as_dtype(dtype)
    rows = looked_up(weight, [ids], 0, are_ids=True, sparse=sparse and weight.requires_grad, widens=dtype in FLOATS)
    return rows if rows.dtype == dtype else rows.astype(dtype)


OPS = [embedding]
