"""The dispatcher's seams, each tried with a small version of the feature that it is there for."""

import numpy as np
import pytest
from support.helpers import assert_close, line, place

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.core import Tensor, composite, from_piece, tiling_of
from shardwise.core.dispatch import _dispatch
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.dist import Piece

pytestmark = pytest.mark.ranks

X, W = np.random.default_rng(0).normal(size=(2, 5, 5))


class Autocast(Mode):
    """Runs float64 products in float32."""

    def plan(self, op, arguments, plan):
        return self if op.name == "matmul" and arguments[0].dtype == np.float64 else plan

    kind = "decomposition"

    def run(self, op, values, operands):
        return op(*(x.astype(np.float32) for x in operands))


class Log(Mode):
    def __init__(self, log, label):
        self.log, self.label = log, label

    def call(self, op, values):
        self.log.append((self.label, op.name))
        return super().call(op, values)


@composite()
def squared(x: Tensor) -> Tensor:
    return x @ x


def test_a_call_hook_sees_only_the_programs_calls_and_the_last_mode_comes_first():
    x, log = sw.tensor(X), []
    with using(Log(log, "outer")), using(Log(log, "inner")):
        result = squared(x)
    x @ x
    assert log == [("inner", "squared"), ("outer", "squared")]
    assert_close(result, X @ X)


def test_a_plan_hook_reaches_nested_calls_and_changes_nothing_outside_its_block():
    x = place(X, line(), [Shard(0)])
    assert squared(x).dtype == np.float64
    with using(Autocast()), using(Log([], "")):
        narrow = squared(x)
    assert (narrow.dtype, squared(x).dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(narrow.numpy(), X @ X, atol=1e-5)


def test_a_mode_keeps_its_plans_until_the_op_changes():
    x, mode = sw.tensor(X), Autocast()

    def misses():
        before = _dispatch.plan_misses()
        with using(mode):
            x @ x
        return _dispatch.plan_misses() - before

    assert (misses(), misses()) == (3, 0)  # the product in each dtype, and the cast
    sw.ops.matmul.forget_plans()
    assert misses() == 2


def test_recompute_runs_again_under_the_modes_of_its_first_run():
    def gradient(run):
        w = place(W, line(), [Replicate()], requires_grad=True)
        with using(Autocast()):
            y = run(lambda: (place(X, line(), [Shard(0)]) @ w).tanh())
        y.sum().backward()
        return w.grad.numpy()

    np.testing.assert_array_equal(gradient(sw.recompute), gradient(lambda function: function()))


def test_a_step_can_be_recorded_as_plans_and_replayed_on_other_values():
    steps = []

    class Recorded:
        def __init__(self, plan):
            self.plan, self.kind = plan, plan.kind

        def run(self, op, values, operands):
            result = self.plan.run(op, values, operands)
            if self.kind == "kernel":
                steps.append((self.plan, op, values, operands, result))
            return result

    class Record(Mode):
        def plan(self, op, arguments, plan):
            return Recorded(plan)

    x = place(X, line(), [Shard(0)])
    with using(Record()):
        y = (squared(x) * 2).tanh()
    anew, before = {id(x): place(W, line(), [Shard(0)])}, _dispatch.plan_misses()
    for plan, op, values, operands, result in steps:
        anew[id(result)] = plan.run(op, values, [anew.get(id(operand), operand) for operand in operands])
    assert _dispatch.plan_misses() == before
    assert_close(anew[id(y)], np.tanh(W @ W * 2))


def test_a_collective_can_be_left_unfinished_until_its_result_is_read():
    finished = []

    class Deferred(Mode):
        def call(self, op, values):
            if op.name != "reshard":
                return super().call(op, values)

            def wait(_):
                finished.append(op.name)
                return op.schema.call(op, values)

            result = from_piece(Piece(None, tiling_of(whole), whole.dtype, values[0]._lineage))
            result._initializer = wait
            return result

    x, whole = place(X, line(), [Shard(0)]), place(X, line(), [Replicate()])
    with using(Deferred()):
        gathered = sw.reshard(x, line(), [Replicate()])
    assert (finished, gathered.placements) == ([], [Replicate()])
    assert_close(gathered + 1, X + 1)
    assert finished == ["reshard"]


def test_a_gradient_hook_may_change_what_a_node_sends():
    class Doubled(Mode):
        def gradient(self, node, compute):
            return {position: term * (2 if node.op.name == "exp" else 1) for position, term in compute().items()}

    x = place(X, line(), [Shard(1)], requires_grad=True)
    loss = (x.exp() + x).sum()
    with using(Doubled()):
        loss.backward()
    assert_close(x.grad, 2 * np.exp(X) + 1)


def test_a_plan_hook_also_gets_what_when_sparse_declares():
    planned = []

    class Note(Mode):
        def plan(self, op, arguments, plan):
            planned.append((op.name, plan.kind))
            return plan

    @sw.op(spmd=sw.Factors("... -> ..."))
    def stored(x: sw.Meta) -> sw.Meta:
        return x

    stored.when_sparse("x")(lambda x: x.value)
    with using(Note()):
        assert_close(stored(sw.SelectedRows([0], sw.tensor(X[:1]), 5)), X[:1])
    assert planned == [("stored", "decomposition")]
