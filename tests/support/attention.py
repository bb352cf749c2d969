"""Attention in NumPy, and cases of what a query may see."""

import numpy as np


def visible(queries, keys, is_causal=False, window=None, query_offset=0, segment_ids=None, key_segment_ids=None):
    behind = query_offset + np.arange(queries)[:, None] - np.arange(keys)
    seen = ((behind >= 0) | (not is_causal)) & (abs(behind) < (window or np.inf))
    if segment_ids is None:
        return seen
    own, others = segment_ids[..., None, :, None], segment_ids if key_segment_ids is None else key_segment_ids
    return seen & (own == others[..., None, None, :]) & (own >= 0)


def attention(q, k, v, seen, scale, upstream=None):
    """The result, or with `upstream` also the three gradients."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    powers = np.exp(scale * q @ k.mT) * seen
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    if upstream is None:
        return weights @ v
    scores = scale * weights * (upstream @ v.mT - (weights * (upstream @ v.mT)).sum(-1, keepdims=True))
    shared = [x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (scores.mT @ q, weights.mT @ upstream)]
    return weights @ v, scores @ k, *shared


PACKED = np.array([np.repeat([0, 1, 2, -1], [37, 3, 45, 15]), np.repeat([-1, 7, 3, 7], [40, 20, 35, 5])])
CASES = {
    "window": (100, 100, {"is_causal": True, "window": 7}),
    "window both ways": (70, 100, {"window": 20, "query_offset": 11}),
    "window past the keys": (70, 20, {"is_causal": True, "window": 3}),
    "packed": (100, 100, {"is_causal": True, "segment_ids": PACKED}),
    "packed both ways": (100, 100, {"segment_ids": PACKED[0].astype(np.int8)}),
    "all at once": (
        40,
        100,
        {
            "is_causal": True,
            "window": 30,
            "query_offset": 50,
            "segment_ids": PACKED[:, 50:90],
            "key_segment_ids": PACKED,
        },
    ),
    "one token": (
        1,
        100,
        {"is_causal": True, "query_offset": 70, "segment_ids": PACKED[:, 70:71], "key_segment_ids": PACKED},
    ),
    "one token in a window": (1, 100, {"is_causal": True, "query_offset": 70, "window": 9}),
}
