"""The matrix products of the workloads beside oneDNN's, on one thread: `python benchmarks/products.py`.

oneDNN is called through PyTorch, on operands that are already in its own format. Each shape is timed on 16 MiB of
weights in turn, so that they come from beyond the second-level cache, as in a step.
"""

import functools

import numpy as np
import torch
from ops import best_seconds
from threadpoolctl import threadpool_limits

import shardwise as sw

SHAPES = {  # groups, and each one's rows, inner length and columns
    "tp_mlp": (1, 32, 256, 512),
    "moe small, attention": (1, 512, 128, 384),
    "moe small, experts": (4, 256, 128, 256),
    "moe medium, attention": (1, 1024, 256, 768),
    "moe medium, experts": (4, 512, 256, 512),
    "Granite, experts": (16, 128, 1024, 512),
}


def rates(groups: int, rows: int, inner: int, columns: int) -> list[float]:
    """Ours, ours with the weights transposed as in backward, and oneDNN's."""
    x, counts = np.ones((groups * rows, inner), np.float32), sw.tensor([rows] * groups)
    weights = [
        np.ones((groups, inner, columns), np.float32) for _ in range(max(2**22 // (groups * inner * columns), 1))
    ]
    product = functools.partial(sw.ops.grouped_linear, counts) if groups > 1 else lambda x, w: x @ w[0]
    ours, plain = sw.tensor(x), [sw.tensor(w) for w in weights]
    transposed = [sw.tensor(w.mT).mT for w in weights]
    theirs = [part.to_mkldnn() for part in torch.tensor(x).split(rows)]
    packed = [
        (part, torch.tensor(w.T.copy()).to_mkldnn()) for ws in weights for part, w in zip(theirs, ws, strict=True)
    ]
    seconds = best_seconds(
        lambda: all(product(ours, w) is not None for w in plain),
        lambda: all(product(ours, w) is not None for w in transposed),
        lambda: all(torch.nn.functional.linear(part, w) is not None for part, w in packed),
    )
    return [2e-9 * len(weights) * x.size * columns / each for each in seconds]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{'GFLOP/s':<24}{'ours':>8}{'transposed':>12}{'oneDNN':>8}")
    with threadpool_limits(1):
        for name, shape in SHAPES.items():
            print("{:<24}{:>8.0f}{:>12.0f}{:>8.0f}".format(name, *rates(*shape)))
