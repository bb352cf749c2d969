"""`sw.auto_shard`: what it chooses, and that its plans train as one process does."""

import functools
import json
import random
from collections import OrderedDict, UserDict
from dataclasses import make_dataclass

import numpy as np
import pytest
import train_moe
from support.helpers import WORLD, assert_close, grid, line, slow

import shardwise as sw
from shardwise import Replicate, Shard, models, nn, optim
from shardwise._estimate.dry_run import dry_run
from shardwise._estimate.machine import Machine
from shardwise._planner.plan import parse_size
from shardwise.nn import functional as F

R, S0, S1 = Replicate(), Shard(0), Shard(1)
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4}


class Residual(nn.Module):
    def __init__(self, width, depth=4):
        layers = ((nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(depth))
        self.blocks = nn.ModuleList(nn.Sequential(*block) for block in layers)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def planned(build, *shapes, ranks=None, dtype=np.float32, loss=None, machine=None, **options):
    """The plan that a job of these ranks would get."""
    plans, sizes = [], ranks or {"x": 4}

    def script():
        model, inputs = build(), [np.broadcast_to(dtype(0), shape) for shape in shapes]
        loss_fn = loss and (lambda *inputs: loss(model, *inputs))
        plans.append(sw.auto_shard(model, sw.init_mesh(**sizes), *inputs, loss_fn=loss_fn, **options))

    dry_run(script, int(np.prod([*sizes.values()])), 0, machine or Machine(ranks_per_machine=64))
    return plans[0]


def language_loss(model, ids):
    return model(ids, labels=ids).loss


def test_a_wide_model_with_a_tiny_batch_is_split_by_its_hidden_width():
    plan = planned(lambda: Residual(1024), (4, 1024))
    assert plan.placements == {"blocks.*.0.weight": [S1], "blocks.*.0.bias": [S0], "blocks.*.2.weight": [S0], "*": [R]}
    assert plan.zero_stage == 0 and not plan.recomputed


def test_a_narrow_model_with_a_large_batch_is_replicated():
    plan = planned(lambda: Residual(32), (2**15, 32))
    assert (plan.placements, plan.input_placements, plan.recomputed) == ({"*": [R]}, [[S0]], [])


def test_square_layers_are_split_by_columns_and_rows_in_turn():
    def build():
        return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(6)))

    plan = planned(build, (2, 2048), loss=lambda model, x: model(x).sum())
    dims = [plan.placements[f"{n}.weight"][0].dim for n in range(6)]
    assert dims in ([0, 1] * 3, [1, 0] * 3)


@pytest.mark.parametrize("are_own", [False, True])
def test_large_experts_are_spread(are_own):
    def build():
        own = [nn.Sequential(nn.Linear(256, 2048), nn.Linear(2048, 256)) for _ in range(8)] if are_own else None
        return nn.MoE(256, 2048, 8, experts=own)

    plan = planned(build, (4096, 256), loss=lambda model, x: model(x)[0].sum())
    model = sw.shard_layer(build(), sw.ProcessMesh([0]), plan.placements)
    assert all(p.placements == [S0] for p in model.experts.parameters() if p.ndim == 3)
    assert plan.input_placements == [[S0]]


def test_a_huge_vocabulary_is_split_also_where_it_is_tied():
    config = LLAMA | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 2**17 + 1, "tie_word_embeddings": True}
    plan = planned(lambda: models.from_config(config), (4, 16), dtype=np.int64, loss=language_loss)
    assert plan.placements["embed_tokens.weight"] == [S0]


def test_two_axes_are_chosen_together():
    """The batch is large enough for the slow link, but not for all the ranks."""
    machine = Machine(bandwidth=1, local_bandwidth=50, ranks_per_machine=4)
    plan = planned(lambda: Residual(2048), (8192, 2048), ranks={"a": 2, "b": 4}, machine=machine)
    model = sw.shard_layer(Residual(2048), sw.ProcessMesh([[0]]), plan.placements)
    assert plan.input_placements[0][0] == S0 and model.blocks[3][2].weight.placements == [R, S0]


def test_frozen_weights_need_no_split_to_save_traffic():
    def build():
        model = Residual(1024).requires_grad_(False)
        model.blocks[0][0].bias.requires_grad = True
        return model

    assert (
        planned(build, (1024, 1024)).placements
        == {"*": [R]}
        != planned(lambda: Residual(1024), (1024, 1024)).placements
    )


def test_a_plugins_op_is_planned_by_its_rule():
    @sw.op(spmd=sw.Factors("b i, o i -> b o", summed="i"))
    def project(x: sw.Meta, table: sw.Meta) -> sw.Meta:
        return sw.Meta((x.shape[0], table.shape[0]), x.dtype)

    project.kernel("cpu")(lambda x, table, out: np.matmul(x, table.T, out))
    project.grad(lambda grad, x, table: (grad @ table, grad.T @ x))

    class Model(nn.Module):
        def __init__(self):
            self.table = nn.Linear(2**16, 256).weight

        def forward(self, x):
            return project(x, self.table).tanh().sum()

    assert planned(Model, (2, 256)).placements["table"] == [S0]


def test_tighter_limits_give_leaner_plans_and_the_error_names_one_that_is_met():
    def plan(limit):
        return planned(lambda: Residual(256, 8), (4096, 256), memory_limit=limit)

    free = plan(None)
    tight = plan(0.6 * free.peak_bytes)
    assert tight.peak_bytes <= 0.6 * free.peak_bytes and tight.step_seconds > free.step_seconds
    with pytest.raises(MemoryError, match=r"no plan fits in 1\.0 MiB .* the least that would do is") as refusal:
        plan("1 MiB")
    least = str(refusal.value).partition("would do is ")[2].partition(". ")[0]
    assert plan(least).peak_bytes <= parse_size(least) < tight.peak_bytes * 1.1


def test_a_model_that_is_not_trained_is_planned_for_its_forward_pass():
    plan = planned(lambda: Residual(64).requires_grad_(False), (4096, 64))
    assert (plan.input_placements, plan.zero_stage, plan.sent_bytes < 16) == ([[S0]], 0, True)


def mixture():
    model = train_moe.LanguageModel(train_moe.Size(width=10, heads=2, hidden=7, layers=2, context=5, batch=7))
    ids = np.random.default_rng(0).integers(256, size=(2, 7, 5))
    return model, lambda ids, targets: train_moe.training_loss(*model(ids), targets), tuple(ids)


def tied_and_frozen():
    model = models.from_config(
        LLAMA | {"hidden_size": 8, "intermediate_size": 11, "vocab_size": 13, "tie_word_embeddings": True}
    )
    model.layers[0].mlp.requires_grad_(False)
    ids = np.random.default_rng(0).integers(13, size=(5, 7))
    return model, lambda batch, scale: scale * language_loss(model, batch["ids"]), ({"ids": ids}, 2)


@pytest.mark.ranks
@pytest.mark.two_axes
@pytest.mark.parametrize("bandwidth", [1e-4, *slow(1e4)])  # at which tiny models are worth splitting, or not
@pytest.mark.parametrize("case", [mixture, tied_and_frozen])
def test_a_plan_gives_the_one_process_losses(case, bandwidth, monkeypatch, tmp_path):
    speeds = {"tflops": 1e-6, "op_overhead": 1e-3, "bandwidth": bandwidth, "local_bandwidth": bandwidth}
    (tmp_path / "speeds.json").write_text(json.dumps(speeds))
    monkeypatch.setenv("SHARDWISE_MACHINE", str(tmp_path / "speeds.json"))

    def train(**options):
        sw.manual_seed(0)
        model, loss_fn, inputs = case()
        optimizer, plan, losses = optim.AdamW(model.to(np.float64).parameters(), lr=0.01), None, []
        if options:
            plan = sw.auto_shard(model, grid(), *inputs, loss_fn=loss_fn, **options)
            assert all(p._initializer is not None for p in model.parameters())
            optimizer, inputs = plan.optimizer(optimizer), plan.shard_inputs(*inputs)
        for _ in range(3):
            losses.append(loss_fn(*inputs))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return sw.tensor([loss.item() for loss in losses], np.float64), plan

    (expected, _), (found, free) = train(), train(memory_limit="1 GB")
    assert_close(found, expected)
    found, tight = train(memory_limit=free.peak_bytes)  # which leaves that plan no headroom
    assert_close(found, expected)
    assert tight.peak_bytes < free.peak_bytes
    assert len({*sw.dist.comm.collectives.all_gather_json(str(tight), "of plans")}) == 1
    if WORLD > 1:
        assert free.input_placements[0] != [R, R] or len(free.placements) > 1


@pytest.mark.ranks
def test_planning_leaves_no_trace_in_what_the_loss_touches():
    class Counting(Residual):
        def __init__(self):
            super().__init__(4, 1)
            self.calls, self.seen = 0, []
            self.register_buffer("mean", sw.zeros(4))

        def forward(self, x):
            self.calls += 1
            self.seen.append(x)
            self.mean.assign(self.mean + x.detach().mean(0))
            return super().forward(F.dropout(x, 0.5))

    def losses(plans):
        sw.manual_seed(0)
        model, teacher, x = Counting(), nn.Linear(4, 4), np.ones((6, 4), np.float32)
        scale = sw.ones(4, mesh=line(), placements=[S0]).requires_grad_()
        model.blocks[0][0].weight.assign(0.5)

        def loss_fn(x):
            return model(teacher(x) * scale)

        if plans:
            (x,) = sw.auto_shard(model, line(), x, loss_fn=loss_fn).shard_inputs(x)
            assert (model.calls, model.seen, model.mean.tolist(), scale.grad, teacher.bias.grad) == (
                0,
                [],
                [0] * 4,
                None,
                None,
            )
        loss = loss_fn(x)
        loss.backward()
        return loss, scale.grad, model.mean

    for found, expected in zip(losses(plans=True), losses(plans=False), strict=True):
        assert_close(found, expected, 1e-5)


def test_a_second_plan_does_not_count_on_what_the_first_recomputed():
    def plan(model, limit=None):
        return sw.auto_shard(model, sw.ProcessMesh([0]), np.ones((4096, 16), np.float32), memory_limit=limit)

    free, model = plan(Residual(16)), Residual(16)
    assert plan(model, 0.8 * free.peak_bytes).recomputed
    assert str(plan(model)) == str(free)


def test_a_frozen_model_is_planned_for_a_gradient_that_passes_through_it():
    def plan(trains):
        def loss(model, x):
            return model(x + sw.zeros(64).requires_grad_(trains))

        return planned(lambda: Residual(64).requires_grad_(False), (4096, 64), loss=loss)

    tuning = plan(True)
    assert (tuning.input_placements, tuning.zero_stage) == ([[S0]], 0) and tuning.peak_bytes > plan(False).peak_bytes


@pytest.mark.ranks
def test_planning_leaves_no_trace_outside_the_model():
    def losses(plans):
        sw.manual_seed(0)
        model, teacher, x = Residual(4, 1), nn.Linear(4, 4), np.ones((4096, 4), np.float32)
        weights, baseline, model.tables = sw.rand((4096, 1)), sw.zeros(()), OrderedDict()
        teacher.register_buffer("centre", sw.zeros(4))

        def loss_fn(x):
            teacher.centre = teacher.centre + teacher(x).detach().mean(0)
            loss = model(x * weights * model.tables.setdefault(4, sw.arange(4) + 1) - teacher.centre) - baseline
            baseline.assign(baseline + 0.5 * loss.detach())
            return loss

        (x,) = sw.auto_shard(model, line(), x, loss_fn=loss_fn).shard_inputs(x) if plans else (sw.tensor(x),)
        return [loss_fn(x), loss_fn(x)]

    for found, expected in zip(losses(plans=True), losses(plans=False), strict=True):
        assert_close(found, expected, 1e-5)


def test_planning_draws_nothing_from_pythons_or_numpys_generator():
    def seed():
        random.seed(0)
        np.random.seed(0)

    def draw():
        return random.random() + np.random.rand()

    seed()
    planned(lambda: Residual(4, 1), (4, 4), loss=lambda model, x: model(x * draw()))
    found = draw()
    seed()
    assert found == draw()


@pytest.mark.ranks
@pytest.mark.parametrize("make", [lambda n: sw.arange(n) + 0, lambda n: sw.shard_tensor(np.arange(n), line(), [S0])])
def test_a_tensor_that_was_cached_while_planning_cannot_be_read(make):
    model, table, x = Residual(4, 1), functools.cache(make), np.ones((6, 4), np.float32)
    sw.auto_shard(model, line(), x, loss_fn=lambda x: model(x * table(4)))
    with pytest.raises(RuntimeError, match="Clear the cache"):
        table(4) + 1
    table.cache_clear()
    assert table(4).tolist() == [0, 1, 2, 3]


def test_a_block_that_the_plan_recomputes_changes_its_attributes_once():
    class Block(nn.Module):
        def __init__(self):
            self.up, self.down, self.penalties, self.calls = nn.Linear(4, 64), nn.Linear(64, 4), [], 0

        def forward(self, x):
            self.calls += 1
            hidden = self.up(x).tanh().sin() / self.calls
            self.penalties.append(hidden.square().mean())
            return self.down(hidden)

    def losses(share):
        sw.manual_seed(0)
        model, x = nn.Sequential(*(Block() for _ in range(4))), sw.randn((512, 4))

        def loss_fn(x):
            loss = model(x).square().mean() + sum(penalty for block in model for penalty in block.penalties)
            for block in model:
                block.penalties.clear()
            return loss

        if share:
            plan = functools.partial(sw.auto_shard, model, sw.ProcessMesh([0]), x, loss_fn=loss_fn)
            assert plan(memory_limit=share * plan().peak_bytes).recomputed
        for _ in range(2):
            (loss := loss_fn(x)).backward()
        return loss, model[0].up.weight.grad

    for found, expected in zip(losses(0.8), losses(None), strict=True):
        assert_close(found, expected, 1e-5)


@pytest.mark.ranks
def test_ranks_get_one_plan_though_the_loss_reads_uneven_shards():
    model, x = Residual(6, 1), np.ones((31, 6), np.float32)
    target = sw.shard_tensor(x, line(), [S0])
    plan = sw.auto_shard(model, line(), x, loss_fn=lambda x: model(x * target))
    figures = sw.dist.comm.collectives.all_gather_json([str(plan), plan.peak_bytes], "of plans")
    assert figures == figures[:1] * WORLD


@pytest.mark.parametrize("kind", [UserDict, make_dataclass("Batch", ["x"])])
def test_a_batch_that_cannot_be_split_is_refused(kind):
    model, x = Residual(2, 1), np.ones((3, 2), np.float32)
    with pytest.raises(TypeError, match=f"auto_shard.*within a {kind.__name__}.*or dicts"):
        sw.auto_shard(model, line(), kind(x=x), loss_fn=lambda batch: model(sw.tensor(x)))


@pytest.mark.parametrize(
    ("given", "nbytes"), [("12 GiB", 12 * 2**30), (" 1.5gb", 1.5e9), ("500MB", 5e8), ("7", 7), (2e9, 2e9)]
)
def test_sizes(given, nbytes):
    assert parse_size(given) == nbytes


def test_bad_arguments_change_nothing(monkeypatch, tmp_path):
    model, x = Residual(2, 1), np.ones((3, 2), np.float32)
    for limit in ("lots", "12 G", 0, -1, True, float("nan")):
        with pytest.raises(ValueError, match=r"auto_shard.*such as \"12 GiB\""):
            sw.auto_shard(model, line(), x, memory_limit=limit)
    with pytest.raises(MemoryError):
        sw.auto_shard(model, line(), x, memory_limit=1)
    with pytest.raises(TypeError, match="pass a loss_fn"):
        sw.auto_shard(model.blocks[0], line(), x)
    with pytest.raises(TypeError, match="with parameters"):
        sw.auto_shard(nn.GELU(), line(), x)
    with pytest.raises(ValueError, match="the shapes must be"):
        sw.auto_shard(model, line(), x.T)
    assert not any(p.is_dist() for p in model.parameters())
    plan = sw.auto_shard(model, line(), x)
    with pytest.raises(ValueError, match="like those of the shapes"):
        plan.shard_inputs(x, x)
    monkeypatch.setenv("SHARDWISE_MACHINE", str(speeds := tmp_path / "speeds.json"))
    for text in (None, "{", '{"tflops": 0}', '{"gflops": 1}', "[]"):
        if text is not None:
            speeds.write_text(text)
        with pytest.raises(ValueError, match=r"speeds\.json.*doctor --measure"):
            sw.auto_shard(model, line(), x)
    speeds.write_text('{\r\n"tflops": 1e-8\r\n}', "utf-8-sig")
    assert sw.auto_shard(model, line(), x).step_seconds > 10 * plan.step_seconds
