import signal

import pytest
from support.helpers import RANK, WORLD, line, on_rank_0

import shardwise as sw
from shardwise import scripting

pytestmark = pytest.mark.ranks


def fresh_state():
    return {"x": sw.zeros(5, mesh=line(), placements=[sw.Shard(0)]), "draws": []}


def train(folder, steps, during=lambda step: None, **options):
    state = fresh_state()
    with scripting.Checkpointer(folder, state, **options) as run:
        for step in range(run.steps_done + 1, steps + 1):
            state["x"].assign(state["x"] + step)
            state["draws"] = [*state["draws"], sw.rand(1).item()]
            during(step)
            run.step()
    return run.steps_done, state["x"].tolist(), state["draws"]


def saved_step(folder):
    return scripting.Checkpointer(folder, fresh_state(), resume=True).steps_done


def test_a_run_in_two_jobs_equals_one_without_checkpoints(shared_folder):
    whole = train(None, 7)
    sw.manual_seed(0)
    train(shared_folder, 4, every=3)
    sw.manual_seed(1)
    assert saved_step(shared_folder) == 4
    assert train(shared_folder, 7, resume=True) == whole and whole[:2] == (7, [28] * 5)


def test_resuming_before_the_first_save_starts_afresh(shared_folder, capsys):
    assert train(shared_folder / "new", 2, resume=True)[:2] == (2, [3] * 5)
    assert ("no checkpoint" in capsys.readouterr().err) == (RANK == 0)
    assert saved_step(shared_folder / "new") == 2


def test_a_step_that_raises_is_not_saved(shared_folder):
    with pytest.raises(ZeroDivisionError):
        train(shared_folder, 9, lambda step: 1 / (step - 6), every=2)
    assert saved_step(shared_folder) == 4


def test_sigterm_on_one_rank_saves_and_stops_all(shared_folder, capsys):
    def terminate(step):
        if (step, RANK) == (3, WORLD - 1):
            signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as raised:
        train(shared_folder, 9, terminate)
    assert raised.value.code == 0 and saved_step(shared_folder) == 3
    assert ("saved after step 3;" in capsys.readouterr().out) == (RANK == 0)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_without_a_folder_it_neither_communicates_nor_takes_the_signal():
    handler = signal.getsignal(signal.SIGTERM)
    with sw.trace() as trace, scripting.Checkpointer(None, {}, every=1) as run:
        run.step()
        assert signal.getsignal(signal.SIGTERM) == handler
    assert run.steps_done == 1 and not trace.collectives


def test_a_value_that_the_checkpoint_lacks_is_kept(shared_folder):
    train(shared_folder, 2)
    scripting.Checkpointer(shared_folder, state := fresh_state() | {"best": 9.5}, resume=True)
    assert (state["best"], len(state["draws"])) == (9.5, 2)


def test_refusals(shared_folder, fails):
    train(shared_folder, 1, settings={"peak_rate": 1, "model": shared_folder}, checksums={"data": 7})
    for words, (folder, options) in {
        "holds a checkpoint; add --resume": (shared_folder, {}),
        "another --peak-rate: 1 then, and 2 now": (shared_folder, {"resume": True, "settings": {"peak_rate": 2}}),
        "--resume needs --checkpoint": (None, {"resume": True}),
        "--save-every must be positive": (None, {"every": 0}),
        "another --data: its contents differ": (shared_folder, {"resume": True, "checksums": {"data": 8}}),
        "cannot write to ''": ("", {}),
        "manifest.json'; name a folder": (shared_folder / "manifest.json", {}),
        "run'; name a folder": (shared_folder / "manifest.json" / "run", {}),
    }.items():
        with fails(words):
            train(folder, 2, pytest.fail, **options)
    assert saved_step(shared_folder) == 1
    with pytest.raises(ValueError, match="use other keys"):
        scripting.Checkpointer(None, {"step": 0})


def test_a_save_that_fails_is_one_line(shared_folder, fails):
    with fails("save_state_dict"):
        train(shared_folder / "run", 1, lambda step: on_rank_0((shared_folder / "run").touch))
