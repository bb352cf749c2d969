"""One transformer under every parallel style: the same losses, and each style's own collectives."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support import transformer
from support.helpers import RANK, WORLD, assert_close, slow
from support.transformer import LAYERS, batch, in_one_pass, model, one_process_history, placed, train

import shardwise as sw
from shardwise import optim
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

STAGES = {0: lambda axis: None, 1: sw.ShardingStage1, 2: sw.ShardingStage2, 3: sw.ShardingStage3}
AXES = ("dp", "ep", "sp", "tp")
parallel = pytest.mark.skipif(WORLD == 1, reason="one rank communicates nothing")


def mesh_of(*names):
    """Each axis but the last takes 2 ranks while there are some to take."""
    sizes, left = {}, WORLD
    for name in names[:-1]:
        sizes[name] = 2 if left % 2 == 0 else 1
        left //= sizes[name]
    return sw.init_mesh(**sizes, **{names[-1]: left})


def style(*names):
    return pytest.param(names, id=",".join(names), marks=[pytest.mark.two_axes] * (len(names) == 2))


def require_same_history(names, stage=0):
    mesh = mesh_of(*names)
    layer = placed(model(), mesh)
    assert_close(train(layer, in_one_pass(layer), mesh, STAGES[stage](names[0])), one_process_history(), 1e-9)


@pytest.mark.parametrize("names", [style(*names) for count in (1, 2) for names in itertools.combinations(AXES, count)])
def test_one_axis_or_two(names):
    if len(names) == 2 and WORLD < 4:
        pytest.skip("one axis would have size 1, which leaves a style of one axis; test_zero keeps such meshes")
    require_same_history(names)


@pytest.mark.parametrize("stage", [*slow(1), 2, 3])
@pytest.mark.parametrize("names", [style("dp"), style("ep"), style("dp", "tp"), style("dp", "sp")])
def test_zero(names, stage):
    require_same_history(names, stage)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "names"), list(enumerate(itertools.combinations(AXES, 3))))
def test_three_axes(stage, names):
    require_same_history(names, 3 - stage)


def test_recomputation_under_stage_3():
    mesh = mesh_of("dp", "tp")
    layer = placed(model(), mesh)

    def forward(x):
        for part in layer:
            x = sw.recompute(part, x)
        return x

    assert_close(train(layer, in_one_pass(forward), mesh, sw.ShardingStage3("dp")), one_process_history(), 1e-9)


def pipelined(mesh, schedule, micro_batches, stage=None):
    layer, count = model(), mesh.shape[0]
    offsets = [0, *range(len(layer) - count + 1, len(layer) + 1)] if count > 2 else [0, 2, 4][:: 3 - count]
    parts = [placed(layer[start:stop], mesh[index]) for index, (start, stop) in enumerate(itertools.pairwise(offsets))]
    pipeline = sw.Pipeline(parts, F.cross_entropy, micro_batches, schedule)
    assert_close(train(pipeline, pipeline.step, mesh, stage), one_process_history(), 1e-9)


@pytest.mark.parametrize(("schedule", "micro_batches"), [("gpipe", 3), ("1f1b", 4), ("1f1b", 1), ("1f1b", 9)])
def test_a_pipeline_of_all_ranks(schedule, micro_batches):
    pipelined(sw.init_mesh(pp=-1, dp=1), schedule, micro_batches)


@pytest.mark.two_axes
@pytest.mark.parametrize(("name", "stage"), [("dp", 1), ("dp", 3), ("ep", 0), ("sp", 0), ("tp", 0)])
def test_a_pipeline_of_parallel_stages(name, stage):
    pipelined(mesh_of("pp", name), "1f1b", 2, STAGES[stage](name))


@pytest.mark.slow
def test_three_axes_with_a_pipeline():
    pipelined(mesh_of("pp", "dp", "tp"), "1f1b", 3, sw.ShardingStage2("dp"))


def phases(axis, stage=0, experts=0):
    """How many collectives of each kind forward, backward and the step make."""
    mesh = mesh_of(axis)
    layer = placed(model(experts), mesh)
    optimizer = sw.shard_optimizer(optim.AdamW(layer.parameters()), STAGES[stage](axis))
    ids, targets = batch(0, mesh)
    with sw.trace() as forward:
        loss = F.cross_entropy(layer(ids), targets)
    with sw.trace() as backward:
        loss.backward()
    with sw.trace() as step:
        optimizer.step()
    return [dict(Counter(c.kind for c in trace.collectives)) for trace in (forward, backward, step)]


LOSS = {"all_reduce": 2}  # the sums of the losses and of their weights
PARAMETERS = 3 + 15 * LAYERS
USES = PARAMETERS + 1  # the table is read twice


@parallel
def test_collectives_of_data_parallelism():
    assert phases("dp") == [LOSS, {}, {"all_reduce": 1}]


@parallel
def test_collectives_of_tensor_parallelism():
    # One each way for each attention, each MLP and the table; forward, three for the loss, of at most a number a
    # token.
    assert phases("tp") == [{"all_reduce": 2 * LAYERS + 1 + 3}, {"all_reduce": 2 * LAYERS + 1}, {}]


@parallel
def test_collectives_of_sequence_parallelism():
    # Keys and values are gathered, and their gradients scattered.
    assert phases("sp") == [LOSS | {"all_gather": 2 * LAYERS}, {"reduce_scatter": 2 * LAYERS}, {"all_reduce": 1}]


@parallel
def test_collectives_of_expert_parallelism():
    # Each layer finishes two scalars, its balance loss and its z-loss.
    forward = {"all_gather": LAYERS, "all_to_all": 2 * LAYERS, "all_reduce": 2 * LAYERS + 2}
    assert phases("ep", experts=5) == [forward, {"all_to_all": 2 * LAYERS}, {"all_reduce": 1}]


@parallel
def test_collectives_of_zero():
    assert phases("dp", 1) == [LOSS, {}, {"reduce_scatter": 1, "all_gather": 1}]
    assert phases("dp", 2) == [LOSS, {"reduce_scatter": 1}, {"all_gather": 1}]  # they fit in one bucket
    read_again = 2 + 8 * LAYERS  # what backward multiplies by: no bias, and not the table in the lookup
    assert phases("dp", 3) == [LOSS | {"all_gather": USES}, {"reduce_scatter": 1, "all_gather": read_again}, {}]


@parallel
def test_collectives_of_a_pipeline():
    meshes, layer = [sw.ProcessMesh([0]), sw.ProcessMesh([WORLD - 1])], model(0)
    pipeline = sw.Pipeline([placed(layer[:2], meshes[0]), placed(layer[2:], meshes[1])], F.cross_entropy, 3)
    ids, targets = (np.asarray(x)[1:] for x in batch(0))
    with sw.trace() as trace:
        pipeline.step(ids, targets)
    table, activation = (transformer.VOCABULARY, transformer.WIDTH), (2, 5, transformer.WIDTH)
    moves = [(c.kind, c.shape) for c in trace.collectives if c.kind != "broadcast"]
    assert moves == [("all_to_all", shape) for shape in [table, *[activation] * 6, table] if RANK in (0, WORLD - 1)]
