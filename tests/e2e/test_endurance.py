"""Long runs, huge tensors and crowded starts."""

import json
import os
import shutil
import subprocess

import pytest
from support.launching import THROUGH_MPI, succeeds

pytestmark = pytest.mark.slow


def test_nothing_piles_up_over_5000_steps():
    """Objects are counted, which unlike resident memory is exact; benchmarks/endurance.py measures that."""
    program = """
import gc, json, sys, numpy as np, shardwise as sw
from shardwise import Shard, nn, optim
mesh = sw.init_mesh(ep=-1)
model = sw.shard_layer(nn.MoE(4, 4, 3, capacity_factor=1.1), mesh, {"experts.*": [Shard(0)]})
optimizer = optim.AdamW(model.parameters())
schedule, counts = optim.CosineSchedule(optimizer, 5000), []
for step in range(1, 5001):
    mesh = sw.init_mesh(ep=-1)
    y, stats = model(sw.randn((8, 4), mesh=mesh, placements=[Shard(0)]))
    (y.square().mean() + step * 1e-3 * stats.balance_loss).backward()
    optim.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    sw.ones(2, mesh=sw.ProcessMesh([1, 0], ["other"]), placements=[Shard(0)]).sum()
    if step in (2000, 5000):
        gc.collect()
        counts.append(sys.getallocatedblocks())
if sw.get_rank() == 0:
    print(json.dumps(counts))
"""
    # Ranks that share a core sleep as they wait. On two, each would spin whenever another test held the other up.
    one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    result = succeeds("-c", program, ranks=2, wrapper=one_core)
    blocks, later_blocks = json.loads(result.stdout)
    assert later_blocks - blocks < 1000  # a leak of one object a step would be 3000


def test_meshes_that_are_made_again_share_their_communicators():
    program = """
import shardwise as sw
from shardwise.dist.runtime.world import current_transport
for _ in range(50):
    for mesh in (sw.init_mesh(ep=-1), sw.ProcessMesh([1, 0], ["other"])):
        sw.ones(2, mesh=mesh, placements=[sw.Shard(0)]).sum()
assert len(current_transport.get()._communicators) == 2
"""
    succeeds("-c", program, ranks=2, env=THROUGH_MPI)


@pytest.mark.parametrize("env", [{}, THROUGH_MPI], ids=["shared memory", "MPI"])
@pytest.mark.skipif(os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 * 2**30, reason="needs 12 GiB")
def test_a_reshard_of_more_than_2_to_the_31_elements(env):
    program = """
import numpy as np, shardwise as sw
from shardwise import Partial, Replicate, Shard
mesh, rank, rows, columns = sw.init_mesh(x=-1), sw.get_rank(), 2**16 + 3, 2**15 + 1
down, across = (np.random.default_rng(n).integers(256, size=n, dtype=np.uint8) for n in (rows, columns))

def require(x, rows=slice(None), columns=slice(None), factor=1):
    local = np.from_dlpack(x.to_local())
    assert local.shape == (len(down[rows]), len(across[columns]))
    for start in range(0, len(local), 1024):
        expected = factor * (down[rows][start : start + 1024, None] + across[columns])
        assert np.array_equal(local[start : start + 1024], expected)

def half(length):
    return slice(rank * (length + 1) // 2, (rank + 1) * (length + 1) // 2)

x = sw.shard_tensor(down[:, None], mesh, [Shard(0)]) + sw.tensor(across)
assert x.size > 2**31
require(sw.reshard(x, mesh, [Shard(1)]), columns=half(columns))
x = sw.reshard(x, mesh, [Replicate()])
require(x)
require(sw.reshard(sw.dtensor_from_local(x.to_local(), mesh, [Partial()]), mesh, [Shard(0)]), half(rows), factor=2)
x = sw.reshard(sw.reshard(x, mesh[:1], [Replicate()]), mesh[1:], [Replicate()])  # one message of over 2 GiB
if rank == 1:
    require(x)
"""
    succeeds("-c", program, ranks=2, env=env)


CROWD = """
import numpy as np, shardwise as sw
rank = sw.get_rank()
x = np.linspace(0.5, 2, 50).astype(["f4", "f8"][rank % 2])
cases = [(sw.exp, np.exp), (sw.log, np.log), (sw.tanh, np.tanh), (sw.sqrt, np.sqrt)]
sw.barrier()
for ours, numpys in cases[rank // 2 :] + cases[: rank // 2]:  # different variants of one kernel, at the same moment
    np.testing.assert_allclose(ours(sw.tensor(x)).numpy(), numpys(x), rtol=1e-6)
"""


def test_eight_ranks_on_a_cold_kernel_cache_and_then_on_what_they_left(tmp_path):
    for _ in range(2):
        succeeds("-c", CROWD, ranks=8, env={"NUMBA_CACHE_DIR": str(tmp_path)})
        assert len([*tmp_path.rglob("*.nbc")]) >= 6


@pytest.mark.parametrize("warm", [False, True])
def test_eight_ranks_on_a_read_only_kernel_cache(tmp_path, warm):
    mount = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
    read_only, env = ["unshare", "-Urm", "sh", "-c", mount, tmp_path], {"NUMBA_CACHE_DIR": str(tmp_path)}
    if not shutil.which("unshare") or subprocess.run([*read_only, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a folder read-only")
    if warm:
        succeeds("-c", CROWD, env=env)
    assert not succeeds("-c", CROWD, ranks=8, env=env, wrapper=read_only).stderr
