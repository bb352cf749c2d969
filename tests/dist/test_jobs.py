"""Short jobs on real ranks: a bad input that one rank sees, sums that MPI would get wrong, and no MPI at all."""

from support.launching import run_python, succeeds


def test_a_bad_id_on_one_rank_ends_the_job(mpi):
    program = """
import shardwise as sw
mesh = sw.init_mesh(x=-1)
print("total", sw.nn.Embedding(3, 1)(sw.shard_tensor([0, 7, 1], mesh, [sw.Shard(0)])).sum().item())
"""
    result = run_python("-c", program, ranks=3, warm=True, timeout=120)
    assert result.returncode != 0
    assert "rank 1 failed" in result.stderr and "Traceback" in result.stderr and "id 7 is out of range" in result.stderr
    assert "total" not in result.stdout


def test_small_integers_wrap_around_as_in_one_process(mpi):
    program = """
import numpy as np, shardwise as sw
mesh = sw.init_mesh(x=-1)
for dtype, value in ("int8", 100), ("uint8", 200), ("int16", 30000), ("uint16", 60000):
    for length in 2, 211:  # the longer one reaches a library's vector code
        terms = np.full((3, length), value, dtype)
        pending = sw.dtensor_from_local(sw.tensor(terms[0]), mesh, [sw.Partial()])
        for placement in sw.Replicate(), sw.Shard(0):
            np.testing.assert_array_equal(sw.reshard(pending, mesh, [placement]).numpy(), terms.sum(0, dtype))
"""
    succeeds("-c", program, ranks=3, warm=True, timeout=120)


def test_one_process_needs_no_mpi_library():
    program = """
import sys
sys.modules["mpi4py"] = None
import shardwise as sw
print(sw.ones(3, mesh=sw.init_mesh(x=-1)).sum().item())
"""
    assert succeeds("-c", program).stdout == "3.0\n"
    assert "`mpich` extra" in run_python("-c", program, ranks=2, timeout=60).stderr
