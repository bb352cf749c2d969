"""All that needs a GPU: the op checker, the tests on 1 to 3 ranks, and then, with the GPU idle, the benchmarks.

    python tests/run_on_gpu.py

Most of the time goes to compiling, so the checks run side by side.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from launching import ROOT, run_python

import shardwise as sw
from shardwise.core.registry import registry


def passes(job):
    ranks, *arguments = job
    result = run_python(*arguments, ranks=ranks, timeout=480)
    shown = result.stdout if ranks is None and not result.returncode else result.stdout[-3000:] + result.stderr[-3000:]
    print(shown, flush=True)
    return not result.returncode


def main():
    sw.ones(1, device="cuda")  # without a GPU, say so once
    registry.load()
    workers, names = max(len(os.sched_getaffinity(0)) // 2, 1), sorted(registry.table)
    jobs = [(ranks, "-m", "pytest", "-q", "tests/cuda") for ranks in (None, 2, 3)]
    jobs += [(None, "-m", "shardwise", "check", "--device", "cuda", *names[i::workers]) for i in range(workers)]
    for folder in (ROOT / "examples" / "plugins").iterdir():
        program = (
            f"import sys, shardwise as sw; sys.path.append({str(folder)!r}); import shardwise_{folder.name} as plugin\n"
            f"sw.register(plugin); print(*(sw.testing.check_op(op, device='cuda') for op in plugin.register_ops()))"
        )
        jobs.append((None, "-c", program))
    jobs.append((2, "examples/train_moe.py", "--device", "cuda", "--steps", 50))
    with ThreadPoolExecutor(workers) as pool:
        results = list(pool.map(passes, jobs))
    results.append(passes((None, "benchmarks/gpu.py")))
    print(f"{sum(results)} of {len(results)} parts passed")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
