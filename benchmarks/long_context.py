"""A rank's memory and work in causal attention over a split sequence: `python benchmarks/long_context.py [CONTEXT]`.

Memory is the peak of the allocations in forward and backward, with the operands. Work is the processor time in the
kernels.
"""

import sys
import time
import tracemalloc
from typing import Any

import measure

HEADS, WIDTH = 4, 64


def as_rank(context: int) -> None:
    import shardwise as sw  # only here, since importing it starts MPI
    from shardwise.dist.comm.collectives import all_gather_json
    from shardwise.kernels.cpu import running_attention
    from shardwise.nn import functional as F

    mesh, work = sw.init_mesh(sp=-1), [0.0]

    def timed(kernel: Any) -> Any:
        def run(*arguments: Any) -> None:
            start = time.thread_time()
            kernel(*arguments)
            work[0] += time.thread_time() - start

        return run

    def step(length: int) -> None:
        q, k, v = (sw.randn((1, HEADS, length, WIDTH), mesh=mesh, placements=[sw.Shard(2)]) for _ in range(3))
        F.scaled_dot_product_attention(*(x.requires_grad_() for x in (q, k, v)), True).sum().backward()

    running_attention.absorb, running_attention.absorb_grad = map(
        timed, (running_attention.absorb, running_attention.absorb_grad)
    )
    step(2048)
    work[0], start = 0, time.perf_counter()
    step(context)
    seconds, worked = time.perf_counter() - start, work[0]
    tracemalloc.start()
    step(context)
    everyone = all_gather_json([tracemalloc.get_traced_memory()[1], seconds, worked], "of figures")
    if sw.get_rank() == 0:
        measure.emit(dict(zip(("peaks", "seconds", "work"), zip(*everyone, strict=True), strict=True)))


def main(context: str) -> None:
    alone = 0
    for ranks in (1, 2, 4):
        figures = measure.output_of([__file__, context, "--rank"], ranks, OMP_NUM_THREADS="1")
        peaks, seconds, work = (list(figures[name]) for name in ("peaks", "seconds", "work"))
        alone = alone or max(peaks)
        balance = f", the busiest works {max(work) / min(work):.2f}x as long as the idlest" if ranks > 1 else ""
        print(
            f"{ranks} rank(s): {max(peaks) / 2**20:.0f} MiB ({max(peaks) / alone:.0%}), {max(seconds):.1f} s{balance}"
        )


if __name__ == "__main__":
    if "--rank" in sys.argv:
        as_rank(int(sys.argv[1]))
    else:
        main(sys.argv[1] if sys.argv[1:] else "16384")
