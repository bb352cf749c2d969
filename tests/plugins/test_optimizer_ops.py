"""The update ops against their formulas, with the arguments that the oracle's cases do not reach."""

import numpy as np
import pytest
from support import formulas
from support.helpers import RANK, WORLD, all_placements, assert_close, grid, if_parallel, kinds, line, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, ops

pytestmark = pytest.mark.ranks

ROWS = np.array([3, 1, 3, 0])
ADAM, POWERS = "moment1 moment2 moment2_max", {"beta1_pow": 0.7, "beta2_pow": 0.9}
CASES = [
    ("sgd_", "", {}, {}),
    ("momentum_", "velocity", {}, {"mu": 0.8, "regularization_coeff": 0.3}),
    (
        "momentum_",
        "velocity",
        {},
        {
            "mu": 0.8,
            "use_nesterov": True,
            "rescale_grad": 0.5,
            "regularization_method": "l2_decay",
            "regularization_coeff": 0.3,
        },
    ),
    ("adagrad_", "moment", {}, {"epsilon": 0.1}),
    ("adam_", ADAM, POWERS, {"beta1": 0.5, "beta2": 0.6, "use_global_beta_pow": True}),
    ("adam_", ADAM, POWERS, {"amsgrad": True, "lazy_mode": True, "skip_update": np.array([False]), "beta2": 0.5}),
    ("adam_", ADAM, POWERS, {"skip_update": np.array([True])}),
    ("adamw_", ADAM, POWERS, {"lr_ratio": 0.3, "with_decay": True, "coeff": 0.5, "amsgrad": True, "epsilon": 0.1}),
    ("adamw_", ADAM, POWERS, {"skip_update": np.array([True]), "with_decay": True}),
    ("adamax_", "moment inf_norm", {"beta1_pow": 0.7}, {"beta1": 0.6, "beta2": 0.7, "epsilon": 0.2}),
]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("name", "slots", "powers", "options"), CASES)
def test_an_update_on_any_layout(name, slots, powers, options, sparse, dtype):
    rng, half, choices = np.random.default_rng(0), dtype == "bfloat16", all_placements(grid(), 2, partial=False)
    wide = np.float32 if half else np.float64
    value, dense = rng.integers(-8, 8, (4, 3)) / 4, np.zeros((5, 3))
    np.add.at(dense, ROWS, value)
    state = {slot: rng.uniform(0.1, 2, (5, 3)).astype(wide) for slot in ["param", *slots.split()]}
    state |= {key: np.array([power], wide) for key, power in powers.items()}
    expected = state | getattr(formulas, name)(**state, grad=dense, learning_rate=0.25, **options)
    if sparse and options.get("lazy_mode"):
        expected |= {
            key: np.where(dense.any(1)[:, None], expected[key], state[key]) for key in ["param", *ADAM.split()]
        }

    def placed(array):
        return place(array, grid(), choices[rng.integers(len(choices))]) if array.ndim == 2 else sw.tensor(array)

    for _ in range(3):
        tensors = {key: placed(array) for key, array in state.items()}
        if half:
            tensors |= {"master_param": tensors["param"], "param": placed(state["param"].astype(dtype))}
        grad = sw.SelectedRows(ROWS, placed(value.astype(dtype)), 5) if sparse else placed(dense.astype(dtype))
        arguments = {**tensors, "grad": grad, "learning_rate": 0.25, "multi_precision": half, **options}
        if sparse and name in ("adamw_", "adamax_"):
            with pytest.raises(TypeError, match=f"{name}.*no kernel for .* with sparse grad"):
                getattr(ops, name)(**arguments)
            return
        assert getattr(ops, name)(**arguments).param_out is tensors["param"]
        if half:
            assert_close(tensors["param"].astype(wide), tensors["master_param"].astype(dtype).astype(wide), 0)
        for key, wanted in expected.items():
            assert_close(tensors["master_param" if half and key == "param" else key], wanted, 1e-6 if half else 1e-12)


def test_merged_adam_is_adam_entry_by_entry():
    def arguments(shape, dtype, placement):
        rng, wide = np.random.default_rng(0), np.float32 if dtype == np.float16 else dtype
        found = {key: rng.uniform(0.1, 1, shape).astype(wide) for key in ["master_param", *ADAM.split()]}
        found |= {"param": found["master_param"].astype(dtype), "grad": rng.standard_normal(shape).astype(dtype)}
        numbers = {key: sw.tensor([value], wide) for key, value in (POWERS | {"learning_rate": 0.1}).items()}
        return {key: place(array, line(), [placement]) for key, array in found.items()} | numbers

    forms = [((5, 3), np.float16, Shard(1)), ((2,), np.float64, Shard(0)), ((), np.float32, Replicate())]
    merged, single = [arguments(*form) for form in forms], [arguments(*form) for form in forms]
    options = {"amsgrad": True, "multi_precision": True, "beta1": 0.6}
    with sw.trace() as trace:
        ops.merged_adam_(**{key: [entry[key] for entry in merged] for key in merged[0]}, **options)
    assert not trace.collectives
    for found, expected in zip(merged, single, strict=True):
        ops.adam_(**expected, **options)
        assert all(found[key].tolist() == expected[key].tolist() for key in found)


def test_sgd_on_a_table_that_stores_only_some_rows():
    table = sw.SelectedRows([7, 2, 5], place(np.ones((3, 2)), line(), [Shard(0)]), 10)
    ops.sgd_(table, 0.5, sw.SelectedRows([5, 7, 5], np.ones((3, 2)), 10))
    assert table.value.numpy()[:, 0].tolist() == [0.5, 1, 0]
    with pytest.raises(ValueError, match="store each of its rows"):
        ops.sgd_(table, 0.5, sw.SelectedRows([3], np.ones((1, 2)), 10))


def test_unscaling_leaves_sums_partial():
    arrays = [np.arange(6.0).reshape(3, 2), np.arange(4, dtype=np.float16) * 8192, np.array(3, np.float32)]
    xs = [place(array, line(), [p]) for array, p in zip(arrays, [Partial(), Shard(0), Replicate()], strict=True)]
    with sw.trace() as trace:
        out, found = ops.check_finite_and_unscale_(xs, 65536.0)
    assert [(c.kind, c.nbytes) for c in trace.collectives] == if_parallel([("all_reduce", 1)])
    assert found.tolist() == [False] and xs[0].placements == [Partial()] and out[0] is xs[0]
    for x, array in zip(xs, arrays, strict=True):
        assert_close(x, array.astype(float) / 65536, 0)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("placement", [Partial(), Shard(0)])
def test_one_ranks_overflow_is_found_on_all(placement, bad):
    x = sw.dtensor_from_local(sw.tensor([bad if RANK == WORLD - 1 else 1.0]), line(), [placement])
    found = ops.check_finite_and_unscale_([sw.ones(2), x], 2).found_infinite
    assert found.to_local().tolist() == [True]


def test_scaling_a_partial_sum_adds_the_bias_once():
    array = np.arange(6.0).reshape(3, 2)
    x = place(array, line(), [Partial()])
    with sw.trace() as trace:
        after, before = ops.scale(x, 2, 5), ops.scale(x, 2, 5, bias_after_scale=False)
    assert kinds(trace) == []
    assert_close(after, array * 2 + 5)
    assert_close(before, (array + 5) * 2)
    assert ops.scale(sw.arange(3), 0.5).tolist() == [0, 0.5, 1] and ops.scale(sw.arange(3), 2).dtype == np.int64


@pytest.mark.parametrize("size", [0, 1e-3, 1e30])
def test_clipping_by_norm_neither_overflows_nor_divides_by_zero(size):
    array = np.float32(size) * np.array([[3, 0], [0, 4], [0, 0]], np.float32)
    for placements in all_placements(grid(), 2, partial=False):
        assert_close(
            ops.clip_by_norm(place(array, grid(), placements), 1), formulas.clipped(array.astype(float), 1), 1e-6
        )


def test_ops_that_map_selected_rows():
    x = sw.SelectedRows([2, 0, 2], place(np.array([[3.0], [0], [1]]), line(), [Shard(0)]), 4)
    for found, rows, values in [
        (ops.scale(x, 2, 1), [2, 0, 2], [7, 1, 3]),
        (sw.square(x), [2, 0, 2], [9, 0, 1]),
        (4 * x / 2, [2, 0, 2], [6, 0, 2]),
        (sw.clip(x, None, 3.5), [0, 2], [0, 3.5]),
        (ops.clip_by_norm(x, 2), [0, 2], [0, 2]),
        (ops.dgc_clip_by_norm(x, 3, 2, rampup_begin_step=3), [0, 2], [0, 2]),
        (ops.dgc_clip_by_norm(x, 3, 2), [2, 0, 2], [3, 0, 1]),
    ]:
        assert (found.rows.tolist(), found.value.numpy()[:, 0].tolist(), found.height) == (rows, values, 4)
    with pytest.raises(TypeError, match=r"mean.*to_dense"):
        ops.mean(x)


def test_missing_state_is_refused():
    x, half = sw.ones(2), sw.ones(2, dtype=np.float16)
    with pytest.raises(ValueError, match=r"sgd_.*needs a master_param of float32\[2\]"):
        ops.sgd_(half, 0.1, half, multi_precision=True)
    with pytest.raises(ValueError, match="amsgrad needs moment2_max"):
        ops.adam_(x, x, 0.1, +x, +x, beta1_pow=sw.ones(1), beta2_pow=sw.ones(1), amsgrad=True)
