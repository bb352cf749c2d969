"""Ranks that disagree, fail or wait, under a real mpiexec. A test that takes `mpi` runs under MPICH and Open MPI."""

import os
import re
import signal
import time

import pytest
from support.launching import run_python, started, succeeds

from shardwise.dist.guard.checksums import Entry, first_difference

PRELUDE = """\
import copy, os, signal, subprocess, sys, time, numpy as np, shardwise as sw
from shardwise import Partial, Replicate, Shard, nn
rank, mesh = sw.get_rank(), sw.init_mesh(x=-1)
x, y = (sw.shard_tensor(np.arange(9, dtype="f4") * n, mesh, [Shard(0)]) for n in (1, 2))
"""


@pytest.fixture
def job(tmp_path):
    """Writes a script, in whose body lines count from 5."""

    def write(body):
        (tmp_path / "job.py").write_text(f"{PRELUDE}{body.strip()}\nsw.barrier()\nprint('finished')\n")
        return tmp_path / "job.py"

    return write


def report_of(script, ranks=3, **env):
    """The one report with which the job must fail."""
    result = run_python(script, ranks=ranks, warm=True, timeout=120, env=env)
    assert result.returncode in (1, 130) and "finished" not in result.stdout, result.stderr
    assert result.stderr.count("which ends the job") == 1, result.stderr
    return result.stderr.replace(f"{script.parent}/", "")


DISAGREEMENTS = {
    "opposite order on two lines": (
        "if rank == 1: y.sum()\nx.sum()\nif rank != 1: y.sum()",
        r"ranks 0, 2: all_reduce .* job.py:6\n  rank 1: all_reduce .* job.py:5\n.*another order",
    ),
    "opposite order on one line": (
        "for z in (x, y)[:: 1 if rank else -1]: z.sum()",
        r"ranks 0-2: all_reduce .* job.py:5\n.*computed differently: one way on rank 0 and another on ranks 1-2\.",
    ),
    "opposite order, of values that differ by a number": (
        "for n in (2, 3.0)[:: 1 if rank else -1]: (x > n).sum()",
        "another order",
    ),
    "or by a shape": (
        "for n in (4, 5)[:: 1 if rank else -1]: sw.ones(n, mesh=mesh, placements=[Shard(0)]).sum()",
        "another order",
    ),
    "or by a plain tensor": ("for mask in np.eye(2, 9)[:: 1 if rank else -1]: (x * mask).sum()", "another order"),
    "assigned values": ("x.assign(np.random.rand(9)).sum()", "different numbers"),
    "a loader's data": ("sw.shard_dataloader(np.random.rand(9), mesh, batch_size=3)", "different data"),
    "a save on the way out": (
        "try:\n    if rank == 1: {}['cause']\n    x.sum()\nfinally: sw.barrier()",
        r"rank 1: barrier at job.py:8: after KeyError\(\"'cause'\"\) at job.py:6",
    ),
    "an attribute": ("x.reshape(3, 3)[:, rank].sum()", "computed differently"),
    "shapes": (
        "sw.ones(4 + (rank == 2), mesh=mesh, placements=[Shard(0)]).numpy()",
        r"float32\[4\].*rank 2: .*float32\[5\]",
    ),
    "dtypes": ("x.astype('i4' if rank else 'f4').numpy()", r"rank 0: .*float32\[9\].*ranks 1-2: .*int32\[9\]"),
    "placements": ("sw.shard_tensor(np.eye(3), mesh, [Shard(rank % 2)])", r"Shard\(dim=0\).*rank 1: .*Shard\(dim=1\)"),
    "targets": (
        "sw.reshard(sw.ones((3, 3), mesh=mesh, placements=[Partial()]), mesh, [Shard(rank % 2)])",
        r"reduce_scatter .* to \[Shard\(dim=0\)\].* to \[Shard\(dim=1\)\]",
    ),
    "order between meshes": (
        "a, b = (sw.reshard(z, mesh[:1], [Replicate()]) for z in (x, y)[:: 1 if rank else -1])",
        "reshard of .* on another mesh.*another order",
    ),
    "data": ("sw.shard_tensor(np.arange(999) == 7 + (rank == 2), mesh)", "shard_tensor .* job.py:5.*different data"),
    "large data": ("sw.shard_tensor(np.random.rand(999, 999).T, mesh)", "different data"),
    "weights": (
        "layer = nn.Linear(2, 2)\nlayer.bias.assign(rank)\nsw.shard_layer(layer, mesh)",
        "shard_layer .* job.py:7.*different data",
    ),
    "seeds": ("sw.manual_seed(rank)\nx.sum()", r"rank 2: all_reduce .*\(seed 2, 0 draws\).*different seeds"),
    "the seed of weights not yet made": (
        "sw.manual_seed(rank)\nlayer = nn.Linear(2, 2)\nsw.manual_seed(0)\nsw.shard_layer(layer, mesh)",
        "shard_layer .* job.py:8.*different seeds",
    ),
    "a generator": ("sw.randn(3, mesh=mesh, generator=sw.Generator(rank))", "randn .*different seeds"),
    "a loader's seed": ("sw.shard_dataloader(range(9), mesh, batch_size=3, seed=rank)", "shard_dataloader at job.py:5"),
    "a drifted stream": ("if rank == 1: sw.rand(1)\nx.sum()", r"rank 1: .*\(seed 0, 1 draws\).*has drifted"),
    "backward": (
        "z = x.requires_grad_().cumsum()\nloss = z.sum()\nif rank == 0: loss.backward()",
        r"rank 0: all_gather .* job.py:5\n  ranks 1-2: barrier",
    ),
}


def test_a_skipped_collective(job, mpi):
    report = report_of(job("if rank == 0: print(x.numpy())\nx.sum()"))
    assert "the ranks disagree" in report
    assert re.search(
        r"rank 0: all_gather of float32\[9\] as \[Shard\(dim=0\)\] at job.py:5\n  ranks 1-2: all_reduce .* job.py:6\n",
        report,
    ), report


@pytest.mark.parametrize(("body", "pattern"), DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_a_disagreement(job, body, pattern):
    report = report_of(job(body))
    assert "the ranks disagree" in report and re.search(pattern, report, re.DOTALL), report


@pytest.mark.parametrize(
    ("leaving", "shown"),
    [
        ("sys.exit(0)", "has exited, by sys.exit(0) at job.py:5"),
        ("sys.exit(3)", "by sys.exit(3)"),
        ("raise SystemExit", "has exited\n"),
        ("os._exit(0)", "by os._exit(0) at job.py:5"),
        ("sys.modules['mpi4py.MPI'].Finalize()", "has exited\n"),
        ("sys.modules['threading'].Timer(999, int).start(), sys.exit(2)", "by sys.exit(2)"),
    ],
)
def test_a_rank_exits_while_others_wait(job, mpi, leaving, shown):
    report = report_of(job(f"if rank == 1: {leaving}\nx.sum()"))
    assert shown in report and "ranks 0, 2: all_reduce of float32[] as [Partial(reduce_type=SUM)] at job.py:6" in report


@pytest.mark.parametrize("level", ["on", "off"])
@pytest.mark.parametrize(("who", "shown"), [("rank == 1", "rank 1 failed"), ("True", "ranks 0-2 failed")])
def test_an_exception_is_printed_once(job, mpi, who, shown, level):
    # The first sum loads its kernel, during which a rank could not say what it is doing.
    report = report_of(job(f"x.sum()\nif {who}: raise KeyError('o' * 2)\nx.sum()"), SHARDWISE_CHECK=level)
    assert shown in report and report.count("Traceback") == report.count("KeyError: 'oo'") == 1
    assert ("ranks 0, 2: all_reduce" in report) == (who != "True" and level == "on")


def test_ranks_that_wait_for_each_other_on_different_axes(job, mpi):
    body = """
grid = sw.init_mesh(a=2, b=2)
a, b = (sw.ones(4, mesh=grid, placements={axis: Shard(0)}) for axis in "ab")
for z in (a, b) if rank in (0, 3) else (b, a): z.sum()
"""
    report = report_of(job(body), ranks=4)
    assert "wait for each other" in report and "among ranks 0, 2 at job.py:7" in report and "among ranks 2-3" in report


@pytest.mark.slow
def test_a_long_wait_is_reported_and_then_ends(job, mpi):
    report = report_of(job("if rank == 1: time.sleep(99)\nx.sum()"), ranks=2, SHARDWISE_TIMEOUT="11")
    assert re.search(r"rank 0 has waited 1\d s for rank 1, in all_reduce .* at job.py:6", report)
    assert "waited for 11 s" in report and "rank 1: no answer" in report and "SHARDWISE_TIMEOUT" in report


def test_a_killed_rank(job, mpi):
    result = run_python(job("if rank == 1: os.kill(os.getpid(), signal.SIGKILL)"), ranks=3, warm=True, timeout=60)
    assert result.returncode == mpi.killed and "finished" not in result.stdout


@pytest.mark.parametrize("target", ["the launcher", "a waiting rank"])
def test_ctrl_c(job, mpi, target):
    script = job("sw.barrier()\nif rank == 0: print(os.getpid(), flush=True)\nif rank == 1: time.sleep(99)")
    with started(script, ranks=3, warm=True, timeout=60) as process:
        waiting = int(process.stdout.readline())
        time.sleep(0.5)
        os.kill(process.pid if target == "the launcher" else waiting, signal.SIGINT)
        output, errors = process.communicate(timeout=50)
    assert process.returncode and "finished" not in output
    if (mpi.name, target) != ("openmpi", "the launcher"):  # which ends the ranks without passing the signal on
        assert errors.count("KeyboardInterrupt") == 1 and "was interrupted" in errors and 'job.py", line' in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mpi", "level"), [("mpich", "off"), ("mpich", "on"), ("mpich", "full"), ("openmpi", "on")], indirect=["mpi"]
)
def test_what_is_no_fault(job, mpi, level):
    body = """
if rank == 0:
    total = x.sum()
else:
    total = x.sum()
if rank == 0:
    print((total * 5).item(), sw.rand(3, generator=sw.Generator(7)).shape, sw.ones(2).sum().item())
assert (total * 2).item() == 72
layer = sw.shard_layer(nn.Linear(9, 2), mesh)
optimizer = sw.optim.Adam(layer.parameters())
if rank == 0:
    optimizer.state_dict()
    copy.deepcopy(layer).load_state_dict(layer.state_dict())
    layer.bias + sw.zeros(2, mesh=mesh) + sw.reshard(sw.ones(2), mesh, [Replicate()])
    subprocess.run([sys.executable, "-c", "import shardwise; assert shardwise.get_world_size() == 1"], check=True)
layer(sw.shard_tensor(np.eye(9, dtype="f4"), mesh, [Shard(0)])).sum().backward()
optimizer.step()
(layer.weight.T @ x).sum()
if rank == 2:
    time.sleep(3)
else:
    sw.ones(2, mesh=mesh[:2], placements=[Shard(0)]).sum()
assert sw.reshard(sw.ones(2, mesh=mesh[2:]), mesh, [Shard(0)]).sum().item() == 2
sw.barrier()
if rank == 0:
    sys.exit()
time.sleep(2 * (rank == 2))
assert sw.ones(2, mesh=mesh[1:], placements=[Shard(0)]).sum().item() == 2
sys.exit()
"""
    assert not succeeds(job(body), ranks=3, warm=True, timeout=120, env={"SHARDWISE_CHECK": level}).stderr


def test_a_thread_saves_while_another_runs_collectives(job, mpi, tmp_path):
    body = f"""
y.sum()
def save():
    while True: sw.save_state_dict({{"x": x}}, {str(tmp_path / "saved")!r})
sys.modules["threading"].Thread(target=save, name="saver").start()
while True: y.sum()
"""
    report = report_of(job(body))
    assert "thread 'saver'" in report and "thread 'MainThread'" in report and "disagree" not in report, report


# The second thread starts once the first is in a barrier, where rank 1 leaves it waiting.
OVERLAP = """
import threading
from shardwise.dist.comm.tracing import listeners
if rank == 1: time.sleep(99)
waiting = threading.Event()
def wait():
    listeners.set((lambda _: waiting.set(),))
    sw.barrier()
threading.Thread(target=wait, name="first", daemon=True).start()
waiting.wait(), time.sleep(0.3)
"""


@pytest.mark.parametrize(
    ("then", "shown"),
    [
        ("x.numpy()", "thread 'MainThread' uses the job while thread 'first' is in a collective"),
        ("sys.exit()", "thread 'MainThread' uses the job while thread 'first' is in a collective"),
        ("{}['cause']", "KeyError: 'cause'"),
    ],
    ids=["a collective", "an exit", "an exception"],
)
def test_while_a_thread_waits_in_a_collective(job, then, shown):
    report = report_of(job(OVERLAP + then), ranks=2)
    assert "rank 0 failed" in report and shown in report, report


def test_ranks_that_enter_a_collective_from_different_threads(job):
    body = """
saver = sys.modules["threading"].Thread(target=x.numpy, name="saver")
if rank == 1: saver.start(), saver.join()
"""
    report = report_of(job(body))
    assert "thread 'MainThread' on ranks 0, 2 and thread 'saver' on rank 1" in report and "disagree" not in report


def test_a_signal_handler_cannot_communicate_within_a_collective(job):
    body = """
def barrier(*_):
    try: sw.barrier()
    except RuntimeError as error: print(error)
def signal_once_queued(frame, event, _):
    if event == "call" and frame.f_code.co_name == "finish": signal.raise_signal(signal.SIGUSR1)
x.numpy(), signal.signal(signal.SIGUSR1, barrier), sys.setprofile(signal_once_queued)
found = y.tolist()
sys.setprofile(None)
assert found == [*range(0, 18, 2)]
"""
    assert succeeds(job(body), ranks=3, warm=True, timeout=120).stdout.count("began within another") == 3


def test_threads_may_hand_the_job_over(job, mpi):
    body = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(2) as pool:
    for _ in range(20):
        assert pool.submit(x.tolist).result() == x.tolist() == [*range(9)]
        assert (pool.submit(y.tolist).result() if rank else y.tolist()) == [*range(0, 18, 2)]
"""
    assert succeeds(job(body), ranks=3, warm=True, timeout=120).stdout.count("finished") == 3


FULL = {
    "a scalar": ("(x * (1 + rank // 2)).sum()", r"ranks 0-1: multiply with y = 1.0 at job.py:5\n  rank 2: .* y = 2.0"),
    "a plain tensor": ("x + sw.ones(9) * rank", r"ranks 0-2: add with y \(float32\[9\]\).*another on rank 1, and a"),
    "replicas": ("sw.dtensor_from_local(sw.ones(2) * rank, mesh, [Replicate()])", "dtensor_from_local .* job.py:5"),
    "a NaN": (
        "z = (x - 1).sqrt()\n(z * 2).sum()",
        r"FloatingPointError: sqrt\(float32\[9\].* job.py:5 is the first op",
    ),
    "a NaN in a formula": ("sw.logsumexp(x)\nsw.mean(x[:0])", r"mean, in divide.* job.py:6"),
    "a NaN in backward": (
        "z = x.requires_grad_().sqrt()\n(z * 0).sum().backward()",
        "the gradient of sqrt, in .* job.py:5 is the first",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("body", "pattern"), FULL.values(), ids=FULL)
def test_the_full_check(job, body, pattern):
    report = report_of(job(body), SHARDWISE_CHECK="full")
    assert re.search(pattern, report, re.DOTALL), report


def test_ranks_may_first_read_parameters_in_any_order_under_the_full_check(job):
    layers = "layers = [sw.shard_layer(nn.Linear(2, 2), mesh) for _ in range(2)]\n"
    script = job(layers + "for layer in layers[:: 1 if rank else -1]: layer.weight.to_local()")
    assert "finished" in succeeds(script, ranks=2, warm=True, timeout=120, env={"SHARDWISE_CHECK": "full"}).stdout


def test_numbers_may_differ_between_meshes_under_the_full_check(job):
    script = job("sw.zeros(2, mesh=sw.init_mesh(stage=-1, x=1)['x']) + rank")
    assert "finished" in succeeds(script, ranks=3, warm=True, timeout=120, env={"SHARDWISE_CHECK": "full"}).stdout


def test_without_the_guard_swapped_sums_go_unnoticed(job):
    script = job(DISAGREEMENTS["opposite order on one line"][0])
    assert "finished" in succeeds(script, ranks=2, warm=True, timeout=60, env={"SHARDWISE_CHECK": "off"}).stdout


@pytest.mark.parametrize("name", ["SHARDWISE_CHECK", "SHARDWISE_TIMEOUT"])
def test_a_misspelt_setting(name):
    assert f"{name} must be" in run_python("-c", "import shardwise", env={name: "-1"}, timeout=60).stderr


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [([1, 2], [1, 2], False), ([5, 1], [1], False), ([], [1], False), ([1, 2], [2, 1], True)],
)
def test_checksum_logs_may_differ_only_by_extra_entries(first, second, differ):
    logs = [[Entry("key", checksum, "", "") for checksum in own] for own in (first, second)]
    assert (first_difference(logs) is not None) == differ


def test_a_difference_is_reported_at_its_own_turn_when_values_repeat():
    logs = [[Entry("key", checksum, "", "") for checksum in own] for own in ([1, 2], [1, 1])]
    assert [entry.checksum for entry in first_difference(logs)] == [2, 1]
