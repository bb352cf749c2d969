"""From one job to the next, through a checkpoint."""

import json
import os
import shutil
import signal
import subprocess
import time
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.examples import in_turn, losses_in, refusal, run_here
from support.launching import ROOT, own_output, ranks_under, run_python, started, succeeds
from training.kill_while_saving import kill_repeatedly

PRELUDE = """
import json, os, signal, sys, numpy as np, shardwise as sw
from shardwise import Shard, nn, optim
folder, saving, rank, mesh = sys.argv[1], sys.argv[2] == "save", sw.get_rank(), sw.init_mesh(x=-1)

def save_or_load(**parts):
    state = {name: part.state_dict() for name, part in parts.items()}
    (sw.save_state_dict if saving else sw.load_state_dict)(state, folder)
    for name, part in parts.items():
        part.load_state_dict(state[name])

def show(*values):
    if rank == 0:
        print(json.dumps(values))
"""


def shown(program, folder, action, ranks, warm=True, **options):
    result = succeeds("-c", PRELUDE + program, folder, action, ranks=ranks, warm=warm, timeout=300, **options)
    return json.loads(result.stdout)


def test_moe_with_adam_and_its_samples_resume_on_any_number_of_ranks(tmp_path):
    program = """
sw.set_default_dtype("float64")
sw.manual_seed(1 if saving else 2)
model = sw.shard_layer(nn.MoE(4, 6, 5, gate="switch"), mesh, {"experts.*": [Shard(0)]})
optimizer = optim.Adam(model.parameters(), lr=0.05)
loader = sw.shard_dataloader([(i, np.sin(i + np.arange(4.0))) for i in range(20)], mesh, batch_size=4)

def step():
    ids, x = next(iter(loader))
    y, stats = model(x)
    ((y - x).square().mean() + stats.balance_loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    return ids.tolist()

if saving:
    step(), step()
save_or_load(model=model, optimizer=optimizer, loader=loader, random=sw.default_generator)
show(step(), [value for p in model.parameters() for value in p.numpy().ravel().tolist()])
"""
    _, uninterrupted = shown(program, tmp_path, "save", 2)
    for ranks in (None, 2, 4):
        ids, weights = shown(program, tmp_path, "load", ranks)
        assert ids == [8, 9, 10, 11]
        np.testing.assert_allclose(weights, uninterrupted, rtol=0, atol=0 if ranks == 2 else 1e-10)


def test_dgc_residuals_go_back_to_their_ranks_or_keep_their_mass(tmp_path):
    program = """
model = sw.shard_layer(nn.Linear(128, 128, bias=False), mesh)
optimizer = optim.DGCMomentum(model.parameters(), lr=0.1)
if saving:
    model(sw.randn((6, 128), mesh=mesh, placements=[Shard(0)])).square().mean().backward()
    optimizer.step()
save_or_load(model=model, optimizer=optimizer)
show(*(optimizer.state_dict()["state"]["0"][slot].tolist() for slot in "uv"))
"""
    saved = np.array(shown(program, tmp_path, "save", 2))
    assert (saved[:, 0] != saved[:, 1]).mean() > 0.9
    np.testing.assert_array_equal(shown(program, tmp_path, "load", 2), saved)
    for ranks in (1, 3):
        loaded = np.array(shown(program, tmp_path, "load", ranks))
        assert loaded.shape[1] == ranks
        np.testing.assert_allclose(loaded.mean(1), saved.mean(1), rtol=1e-6, atol=1e-12)


def test_a_save_killed_after_one_rank_s_file(tmp_path, mpi):
    program = """
import glob, time
from shardwise._training.checkpoint import save
state = {"x": sw.shard_tensor(np.arange(6) * saving, mesh, [Shard(0)])}
if saving:
    sw.save_state_dict(state, folder)
    def die(*arguments):
        while not glob.glob(f"{folder}/save-000002-*"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1:
        save.write_durably = die
    sw.save_state_dict({"x": -state["x"]}, folder)
sw.load_state_dict(state, folder)
show(*state["x"].tolist())
"""
    result = run_python("-c", PRELUDE + program, tmp_path, "save", ranks=2, warm=True, timeout=120)
    assert result.returncode == mpi.killed
    assert len([*tmp_path.glob("*.safetensors")]) == 3
    assert shown(program, tmp_path, "load", 2) == [*range(6)]


@pytest.mark.slow
@pytest.mark.parametrize(("wait", "kills"), [(True, 8), (False, 4)])
def test_kills_at_random_moments(wait, kills):
    outcomes = kill_repeatedly(kills, wait)
    assert outcomes["the old one loaded"] + outcomes["the new one loaded"] == kills


FULL_DISK = """
import errno
state = {"x": sw.shard_tensor(np.arange(6.0), mesh, [Shard(0)]), "text": ""}
sw.save_state_dict(state, folder)
before = sorted(os.listdir(folder))
for large in ({"x": sw.zeros(10**6, mesh=mesh[-1:])}, {"x": -state["x"], "text": "x" * 10**6}):
    try:
        sw.save_state_dict(large, folder)
        sys.exit("it fitted")
    except OSError as error:
        assert error.errno == errno.ERROR and "cannot write" in str(error), error
    assert sorted(os.listdir(folder)) == before
    sw.load_state_dict(state, folder)
show(*state["x"].tolist())
"""


def test_a_full_disk_fails_on_every_rank_and_leaves_the_old_checkpoint(tmp_path, mpi):
    small_disk = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=200k none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    program = FULL_DISK.replace("ERROR", "ENOSPC")
    assert shown(program, tmp_path, "save", 3, warm=False, wrapper=small_disk) == [*range(6)]


def test_a_limit_on_file_size_does_the_same(tmp_path, mpi):
    limit = "import resource; sw.ones(1); resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))"
    assert shown(limit + FULL_DISK.replace("ERROR", "EFBIG"), tmp_path, "save", 3) == [*range(6)]


class Example:
    """Runs of train_moe.py, each with a checkpoint and a log under its name."""

    STEPS = 24
    SHORT_CONTEXT = "example.SIZES['small'] = example.SIZES['small']._replace(context=8)\n"
    # So that a signal arrives well before the end.
    SLOWLY = "import time; step = example.train_step; example.train_step = lambda *a: time.sleep(0.1) or step(*a)"

    def __init__(self, folder):
        self.folder = folder
        (folder / "text.txt").write_bytes("\n".join(topics.values()).encode()[:4000])

    def arguments(self, name, *options):
        files = ["--data", self.folder / "text.txt", "--log", self.folder / f"{name}.jsonl"]
        return [*files, "--checkpoint", self.folder / name, "--steps", self.STEPS, "--gate", "gshard", *options]

    def command(self, name, *options, prelude=""):
        return in_turn("train_moe", [self.arguments(name, *options)], self.SHORT_CONTEXT + prelude)

    def run(self, name, *options, ranks=2):
        succeeds(*self.command(name, *options), ranks=ranks, warm=True)

    def losses(self, name):
        path = self.folder / f"{name}.jsonl"
        return losses_in(path) if path.exists() else []

    def signalled(self, name, number, *options, to_a_rank=False):
        """Send mpiexec or a rank the signal, once some steps are done."""
        with started(*self.command(name, *options, prelude=self.SLOWLY), ranks=2, warm=True, timeout=300) as process:
            while len(self.losses(name)) < 7:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            os.kill(ranks_under(process)[0] if to_a_rank else process.pid, number)
            output, _ = process.communicate(timeout=100)
        assert len(self.losses(name)) < self.STEPS
        return process.returncode, output


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    example = Example(tmp_path_factory.mktemp("example"))
    example.run("whole")
    return example


@pytest.mark.slow
@pytest.mark.xdist_group("example")
def test_the_example_killed_and_resumed_is_bitwise_the_same(example, mpi):
    name = f"killed-{mpi.name}"
    assert example.signalled(name, signal.SIGKILL, "--save-every", 3)[0] == -signal.SIGKILL
    example.run(name, "--resume")
    assert example.losses(name) == example.losses("whole")


@pytest.mark.slow
@pytest.mark.xdist_group("example")
def test_the_example_saves_on_sigterm_and_goes_on_on_another_mesh(example, mpi):
    name = f"stopped-{mpi.name}"
    # Open MPI's launcher would kill the ranks right after passing the signal on.
    status, output = example.signalled(name, signal.SIGTERM, to_a_rank=mpi.name == "openmpi")
    done = len(example.losses(name))
    assert status == 0 and f"saved after step {done};" in output
    example.run(name, "--resume", "--mesh", "dp=3", "--zero", ranks=3)
    found, expected = example.losses(name), example.losses("whole")
    assert len(found) == len(expected)
    # Rounding grows once it has changed a token's expert, so only the next steps are held tightly.
    np.testing.assert_allclose(found[: done + 3], expected[: done + 3], rtol=1e-5)
    np.testing.assert_allclose(found, expected, rtol=1e-2)


@pytest.fixture
def tiny(tmp_path):
    """With a run of two steps, named "run"."""
    tiny = Example(tmp_path)
    run_here("train_moe", *tiny.arguments("run", "--size", "tiny", "--steps", 2))
    return tiny


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("run", [], "add --resume"),
        ("run", ["--resume", "--seed", 5], "another --seed"),
        ("run", ["--resume", "--size", "small"], "another --size"),
    ],
)
def test_the_example_refuses_in_one_line_and_keeps_its_log(tiny, name, options, message):
    assert message in refusal("train_moe", *tiny.arguments(name, "--size", "tiny", *options))
    assert len(tiny.losses("run")) == 3


def test_a_job_prints_that_line_once(tiny, mpi):
    arguments = tiny.arguments("run", "--size", "tiny", "--resume", "--seed", 5)
    result = run_python("examples/train_moe.py", *arguments, ranks=2, warm=True, timeout=120)
    (only_line,) = own_output(result).splitlines()
    assert result.returncode == 1 and "another --seed" in only_line and len(tiny.losses("run")) == 3


def test_a_resumed_run_plots_all_its_steps(tiny, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path: drawn.append(figure.axes[0].lines[0]))
    options = "--size", "tiny", "--steps", 4, "--resume", "--plot", tiny.folder / "run.svg"
    run_here("train_moe", *tiny.arguments("run", *options))
    assert drawn[0].get_xydata().tolist() == [[step + 1, loss] for step, loss in enumerate(tiny.losses("run")[:4])]


def test_a_checkpoint_of_an_earlier_train_moe_resumes(tmp_path):
    """The script at f9041b1 saved it after 3 steps, and on resuming it wrote the log that is beside it."""
    saved = shutil.copytree(ROOT / "tests" / "data" / "train_moe", tmp_path / "saved")
    options = "--data", saved / "text.txt", "--size", "tiny", "--gate", "gshard", "--steps", 6
    run_here("train_moe", *options, "--checkpoint", saved / "checkpoint", "--resume", "--log", tmp_path / "log")
    np.testing.assert_allclose(losses_in(tmp_path / "log"), losses_in(saved / "resumed.jsonl"), rtol=1e-5)
