"""Every argument form of a plugin's op, on real ranks."""

import numpy as np
import pytest
from support import forms
from support.helpers import (
    RANK,
    WORLD,
    all_placements,
    assert_close,
    grid,
    if_parallel,
    kinds,
    layout_cases,
    line,
    place,
    require_one_process_outcome,
)

import shardwise as sw
from shardwise import Partial, Replicate, Shard

pytestmark = pytest.mark.ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
X = np.arange(15.0).reshape(5, 3) - 4


@pytest.mark.filterwarnings("ignore:op no_rule_ has no SPMD rule")
@pytest.mark.parametrize(("op", "sample", "trials"), layout_cases(forms.OPS))
def test_values_and_gradients(op, sample, trials):
    require_one_process_outcome(op, sample, trials)


@pytest.mark.parametrize("placement", [R, P, S0, S1])
def test_without_a_rule_it_warns_once_and_the_target_keeps_its_placements(placement, monkeypatch):
    monkeypatch.setattr(forms.no_rule_, "warned", False)
    forms.no_rule_.forget_plans()
    x = place(X, line(), [placement])
    with pytest.warns(UserWarning, match="no_rule_ has no SPMD rule") as warned:
        assert forms.no_rule_(x, X.T) is forms.no_rule_(x, place(X.T, line(), [S1])) is x
    assert (len(warned), x.placements) == (1, [placement])
    assert_close(x, X + 2 * X[::-1])


def test_entries_of_an_in_place_list_stay_where_they_are():
    xs = [place(X, line(), [placement]) for placement in (S0, S1, R)] + [sw.tensor(X[0])]
    with sw.trace() as trace:
        result = forms.unscale_(xs, None, 2.0)
    assert [(c.kind, c.nbytes) for c in trace.collectives] == if_parallel([("all_reduce", 8)])
    assert result._fields == ("xs_out", "copies_out", "largest")
    assert all(given is returned for given, returned in zip(xs, result.xs_out, strict=True))
    assert [x.placements for x in xs] == [[S0], [S1], [R], None]
    assert (result.copies_out, result.largest.tolist(), xs[1].tolist()) == (None, [5], (X / 2).tolist())


def test_an_in_place_op_joins_the_tape_but_will_not_overwrite_a_leaf():
    x, y = (place(X, line(), [placement], requires_grad=True) for placement in (S0, S1))
    with pytest.raises(ValueError, match="no_grad"):
        forms.multiply_(x, y)
    h = x + 1
    earlier = h.sum()
    forms.multiply_(h, y)
    (earlier + h.sum()).backward()
    assert_close(x.grad, 1 + X)
    assert_close(y.grad, X + 1)
    with sw.no_grad(), pytest.raises(ValueError, match="detach"):
        forms.multiply_(h, y)


def test_a_shape_that_depends_on_data_is_learned_from_the_ranks():
    for threshold in (-9, 0, 6, 99):
        x = place(X - threshold, line(), [S0])
        with sw.trace() as trace:
            kept = forms.positive_rows(x)
        assert (kept.placements, kinds(trace)) == ([S0], if_parallel(["all_gather"]))
        assert_close(kept * 2, 2 * (X - threshold)[X[:, 0] > threshold])


def test_ranks_outside_the_mesh_get_metadata_or_a_refusal():
    mesh = sw.ProcessMesh([WORLD - 1])
    xs = [sw.shard_tensor(X, mesh, [S0], requires_grad=True) for _ in range(2)]
    total, scaled, last = forms.lists(xs)
    forms.multiply_(last, forms.rms_norm(scaled[0]))
    (forms.running_sum(total).sum() + last.sum()).backward()
    forms.descend_([1], xs[0], sw.SelectedRows([1], X[:1], 5))
    assert [t.shape for t in (total, *scaled, last, xs[1].grad)] == [(3,), *[(5, 3)] * 4]
    if mesh.contains(RANK):
        assert forms.positive_rows(xs[1]).shape == (3, 3)
    else:
        with pytest.raises(ValueError, match=f"positive_rows.*depends on data, which rank {RANK} lacks"):
            forms.positive_rows(xs[1])


ROWS, VALUE = np.array([3, 0, 3, 4]), X[:4]
DENSE = np.array([X[1], 0 * X[0], 0 * X[0], X[0] + X[2], X[3]])


@pytest.mark.parametrize("stored", [None, [S0, S1], [R, P]])
def test_sparse_and_dense_kernels_agree_on_any_layout(stored):
    rows = ROWS if stored is None else sw.shard_tensor(ROWS, grid(), [R, S0])
    sparse = sw.SelectedRows(rows, VALUE if stored is None else place(VALUE, grid(), stored), 5)
    for placements in [None, *all_placements(grid(), 2)]:
        param = sw.tensor(X) if placements is None else place(X, grid(), placements)
        forms.descend_([2], param, sparse)
        assert param.placements == placements
        assert_close(param, X - 2 * DENSE)
        y = sw.tensor(X.T, requires_grad=True) if placements is None else place(X.T, grid(), placements, True)
        result = forms.product(sparse, y)
        result.sum().backward()
        assert_close(result, DENSE @ X.T)
        assert_close(y.grad, DENSE.T @ np.ones((5, 5)))


def test_a_bad_row_is_refused_on_every_rank_and_changes_nothing():
    param = place(X, line(), [S0])
    with pytest.raises(IndexError, match=r"descend_.*SelectedRows\(4 of float64\[5, 3\]\).*row 5 is out of range"):
        forms.descend_([1], param, sw.SelectedRows(sw.shard_tensor(ROWS + 1, line(), [S0]), VALUE, 5))
    assert_close(param, X)


def test_the_named_argument_chooses_the_kernel_and_a_miss_lists_them():
    param = sw.full(3, 5, mesh=line(), placements=[S0])
    assert forms.descend_([1], param, [-7.0, 0.0, 7.0]).tolist() == [6, 5, 4]
    missing = (
        "no kernel for cpu int64 with sparse grad.*cpu float32 float64 int64; cpu float32 float64 with sparse grad"
    )
    with pytest.raises(TypeError, match=missing):
        forms.descend_([1], param, sw.SelectedRows([0], [1], 3))


def test_attributes_are_typed_and_meshes_must_agree():
    with pytest.raises(TypeError, match=r"rms_norm\(.*eps must be float"):
        forms.rms_norm(X, eps="small")
    with pytest.raises(ValueError, match=r"lists\(.*different meshes"):
        forms.lists([sw.shard_tensor(X, line())], [sw.shard_tensor(X, grid())])


@pytest.mark.parametrize("placement", [R, P, S0])
def test_a_tensor_that_is_read_and_written_is_read_as_it_was(placement):
    x, shadow = (place(X, line(), [placement]) for _ in range(2))
    forms.multiply_(x, shadow, shadow)  # the kernel changes `shadow` before it reads `y`
    assert_close(x, X * X)
    with pytest.raises(ValueError, match="given twice"):
        forms.unscale_([x, x], None, 2.0)
