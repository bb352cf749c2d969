"""Time add_rms_norm beside the same math in ordinary ops, and a plugin op's dispatch beside a built-in one's.

Install the package, then run `python benchmark.py`.
"""

import statistics
import timeit
from collections.abc import Callable

import shardwise as sw
from shardwise.nn import functional as F

mesh = sw.init_mesh(dp=-1)


def compare(title: str, calls: int, plugin: Callable[[], object], builtin: Callable[[], object]) -> None:
    """The two take turns, so that a drifting machine slows both alike."""
    turns = [[timeit.timeit(work, number=calls) / calls for work in (plugin, builtin)] for _ in range(16)][1:]
    times = [1e6 * statistics.median(column) for column in zip(*turns, strict=True)]
    ratio = statistics.median(theirs / ours for ours, theirs in turns)
    if sw.get_rank() == 0:
        print(f"{title:<40} plugin {times[0]:8.1f} us   built in {times[1]:8.1f} us   {ratio:.2f}x")


def operands(rows: int, width: int) -> tuple[sw.Tensor, sw.Tensor, sw.Tensor]:
    x, residual = (sw.randn((rows, width), mesh=mesh, placements=[sw.Shard(0)], requires_grad=True) for _ in range(2))
    return x, sw.ones(width, mesh=mesh, requires_grad=True), residual


def composed(x: sw.Tensor, weight: sw.Tensor, residual: sw.Tensor) -> tuple[sw.Tensor, sw.Tensor]:
    total = x + residual
    return F.rms_norm(total, weight), total


def with_backward(function: Callable[..., tuple[sw.Tensor, sw.Tensor]], *tensors: sw.Tensor) -> None:
    normed, total = function(*tensors)
    sw.grad((normed + total).sum(), tensors)


if __name__ == "__main__":
    fused, large, small = sw.ops.add_rms_norm, operands(2048, 256), operands(8, 8)
    with sw.no_grad():
        compare("2048 x 256, forward", 20, lambda: fused(*large), lambda: composed(*large))
    compare(
        "2048 x 256, forward and backward",
        10,
        lambda: with_backward(fused, *large),
        lambda: with_backward(composed, *large),
    )
    with sw.no_grad():
        compare(
            "8 x 8, beside the built-in layer_norm",
            2000,
            lambda: fused(*small),
            lambda: sw.ops.layer_norm(*small[:2], small[1]),
        )
