"""The MoE example, as its users start it, gives the CPU's losses on CUDA."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.launching import succeeds

from shardwise.kernels.cuda.jit import SIMULATED


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_losses_are_the_cpus(tmp_path, ranks):
    (tmp_path / "text").write_bytes("".join(topics.values()).encode()[:60])
    options = ["--size", "tiny", "--steps", 2, "--data", tmp_path / "text"] if SIMULATED else ["--steps", 50]
    runs = []
    for device in ("cuda", "cpu"):
        succeeds("examples/train_moe.py", *options, "--log", tmp_path / "log", "--device", device, ranks=ranks)
        log = map(json.loads, (tmp_path / "log").read_text().splitlines())
        runs.append([entry.get("loss") or entry["val_loss"] for entry in log])
        print(f"{device}: from {runs[-1][0]:.4f} to {runs[-1][-1]:.4f}")
    np.testing.assert_allclose(runs[0][:2], runs[1][:2], rtol=1e-4)
    np.testing.assert_allclose(*runs, rtol=0.05)  # rounding sooner or later sends a token to another expert
