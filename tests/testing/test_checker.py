"""The checker passes every built-in op, and catches ops that are wrong on purpose."""

import re

import numpy as np
import pytest
from support import forms
from support.launching import run_python

import shardwise as sw
from shardwise import Factors, Meta, Tensor
from shardwise.core import piece_of
from shardwise.dist import Piece, all_reduce, get_rank
from shardwise.testing import CheckError, check_op

# Ops whose results are integers or booleans, or that are not meant to be differentiated.
NO_GRADIENT = {
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "any", "all", "argmax", "argmin"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
    *("isnan", "isinf", "isfinite", "isclose", "count_nonzero", "nonzero", "argsort", "one_hot"),
    *("full_like", "sgd_", "momentum_", "adagrad_", "adam_", "adamw_", "adamax_", "merged_adam_", "dgc_"),
    *("dgc_momentum_", "check_finite_and_unscale_", "number_count", "assign_pos", "limit_by_capacity"),
    *("prune_gate_by_capacity", "random_routing", "_best_index", "_checked_labels", "_label_total"),
    *("_normal", "_uniform", "_write_", "_rotation_table"),
    # Fused gradients, in whose place a backward that is itself recorded uses ordinary ops.
    *(
        "_attention_grad",
        "_gelu_grad",
        "_norm_grad",
        "_norm_vector_grads",
        "_softmax_grad",
        "_token_losses_grad",
        "_weighted_sum_grad",
    ),
    *("_swiglu_gate_grad", "_weighted_swiglu_grad"),
    *("_sqrt_grad", "_rsqrt_grad", "_tanh_grad", "_sigmoid_grad", "_power_grad", "_logaddexp_grad"),
    *("_silu_grad", "_leaky_relu_grad", "_elu_grad", "_log_softmax_grad", "_scaling_grad", "_divisor_grad"),
}
# The fused loss never holds the logits, which a second derivative would need. Its manual says so.
FUSED_LOSS = {"linear_cross_entropy": 1, "_summarize_logits": 1, "_summarize_logits_grad": 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", dir(sw.ops))
def test_built_in_op(name):
    report = check_op(name)
    assert report.layouts and not any("no rule" in note for note in report.notes)
    assert report.unsplit_factors == []
    assert report.derivatives == (0 if name in NO_GRADIENT else FUSED_LOSS.get(name, 2))


@pytest.mark.parametrize("op", forms.OPS, ids=lambda op: op.name)
def test_every_argument_form(op):
    assert check_op(op).layouts


def unary(kernel, rule="n c -> n c", infer=lambda x: x, grad=None, kernel_options=None, shape=(5, 4), **rule_options):
    @sw.op(spmd=Factors(rule, **rule_options), samples=[(shape,)])
    def suspect(x: Meta) -> Meta:
        return infer(x)

    suspect.kernel("cpu", **{"dtypes": sw.FLOATS} | (kernel_options or {}))(kernel)
    if grad:
        suspect.grad(grad)
    return suspect


def writing(function):
    return lambda x, out: out.__setitem__(..., function(x))


def column(x):
    return Meta(x.shape[1:], x.dtype)


def scalar(x):
    return Meta((), x.dtype)


def only_float32(x):
    if x.dtype != np.float32:
        raise TypeError("x must be float32")
    return x


def affine(rule):
    @sw.op(spmd=rule, samples=[((5, 4), (4, 3), (3,))])
    def suspect(x: Meta, w: Meta, b: Meta) -> Meta:
        return Meta((x.shape[0], w.shape[1]), x.dtype)

    suspect.kernel("cpu")(lambda x, w, b, out: np.add(x @ w, b, out))
    return suspect


def with_second_kernel(kernel, **options):
    op = unary(writing(lambda x: 2 * x))
    op.kernel("cpu", override=True, **options)(kernel)
    return op


def overrun(x, out):
    np.lib.stride_tricks.as_strided(out, (out.size + 1,), (out.itemsize,))[:] = 0


def as_collective(body):
    @sw.collective(samples=[((6,),)])
    def suspect(x: Tensor) -> Piece:
        return body(piece_of(x))

    return suspect


def only_rank_zero_reduces(piece):
    if piece.tiling.layout.mesh and get_rank() == 0:
        all_reduce(np.zeros(1), (0, 1), piece)
    return piece


WRONG = {
    "a whole factor is free": ("rule is wrong", lambda: unary(writing(lambda x: x.cumsum(1)))),
    "a mean is summed": ("rule is wrong", lambda: unary(writing(lambda x: x.mean(0)), "n c -> c", column, summed="n")),
    "a max is summed": (
        "rule is wrong",
        lambda: unary(writing(lambda x: x.max(0, initial=-np.inf)), "n c -> c", column, summed="n"),
    ),
    "relu is linear": ("rule is wrong", lambda: unary(writing(lambda x: np.maximum(x, 0)), linear="x")),
    "a shift is linear": ("rule is wrong", lambda: unary(writing(lambda x: x + 1), linear="x")),
    "factors are swapped": ("rule is wrong|raises", lambda: unary(writing(lambda x: x.T), shape=(4, 4))),
    "a bias is added on each rank": ("rule is wrong", lambda: affine(Factors("m k, k n, n -> m n", summed="k"))),
    "a product is jointly linear": (
        "rule is wrong",
        lambda: affine(Factors("m k, k n, n -> m n", summed="k", added="b", linear="x w")),
    ),
    "offsets are ignored": ("rule is wrong", lambda: unary(writing(lambda x: x + np.arange(len(x))[:, None]))),
    "only ragged shards go wrong": (
        "rule is wrong",
        lambda: unary(lambda x, out, boxes: np.add(x, boxes.x.start[0] % 3, out), shape=(72, 1)),
    ),
    "empty shards crash": (
        "raises ValueError",
        lambda: unary(writing(lambda x: x.max(0)), "n c -> c", column, summed="n", combine="max"),
    ),
    "empty shards are left unwritten": (
        "unwritten",
        lambda: unary(lambda x, out: len(x) and x.sum(0, out=out), "n c -> c", column, summed="n"),
    ),
    "a row is left unwritten": ("unwritten", lambda: unary(lambda x, out: np.copyto(out[1:], x[1:]))),
    "the output is read first": ("reads it before", lambda: unary(lambda x, out: np.add(out, x, out))),
    "an input is modified": ("modifies an input", lambda: unary(lambda x, out: np.copyto(out, np.abs(x, x)))),
    "it writes past the end": ("out of bounds", lambda: unary(overrun)),
    "a returned shape differs": (
        "disagrees with infer-meta",
        lambda: unary(lambda x: x.T, kernel_options={"returns": True}),
    ),
    "a returned dtype differs": (
        "disagrees with infer-meta",
        lambda: unary(lambda x: x.astype(float), kernel_options={"returns": True}),
    ),
    "strides are ignored": (
        "depends on strides",
        lambda: unary(writing(lambda x: x.ravel("K").reshape(x.shape)), kernel_options={"strided": True}),
    ),
    "float32 differs": (
        "kernels disagree",
        lambda: with_second_kernel(writing(lambda x: 2.01 * x), dtypes=["float32"]),
    ),
    "repeated rows overwrite": (
        "kernels disagree",
        lambda: with_second_kernel(
            lambda x, out: (out.fill(0), out.__setitem__(x.rows, 2 * x.value)), sparse="x", dtypes=sw.FLOATS
        ),
    ),
    "a gradient is off": (
        "gradient is wrong",
        lambda: unary(writing(np.sin), grad=lambda grad, x: grad * (1 - x * x / 2)),
    ),
    "a gradient is slightly off": (
        "gradient is wrong",
        lambda: unary(writing(np.exp), grad=lambda grad, out: grad * out * 1.001),
    ),
    "a gradient ignores its input": ("gradient is wrong", lambda: unary(writing(np.exp), grad=lambda out: out)),
    "a gradient is missing": ("gradient is wrong", lambda: unary(writing(np.exp), grad=lambda: None)),
    "a gradient has the wrong shape": ("raises ValueError", lambda: unary(writing(np.exp), grad=lambda grad: grad.T)),
    "a gradient drops its history": (
        "second derivative is wrong",
        lambda: unary(writing(np.exp), grad=lambda grad, out: grad * out.detach()),
    ),
    "a gradient reads local shards": (
        "depends on the layout|raises",
        lambda: unary(writing(lambda x: 5 * x), grad=lambda grad, x: grad * x.to_local().shape[0]),
    ),
    "a collective op modifies its input": (
        "modifies an input",
        lambda: as_collective(lambda piece: piece._replace(array=np.multiply(piece.array, 2, piece.array))),
    ),
    "NaN would hide any gradient": ("gives NaN", lambda: unary(writing(np.sqrt), grad=lambda grad: 1000 * grad)),
    "a mask would hide the rule": (
        "rule is wrong",
        lambda: unary(writing(lambda x: np.where(x > 0.3, -1e12, x.cumsum(1)))),
    ),
    "rows that are not listed stay unwritten": (
        "unwritten",
        lambda: with_second_kernel(
            lambda x, out: (out.__setitem__(x.rows, 0), np.add.at(out, x.rows, 2 * x.value)),
            sparse="x",
            dtypes=sw.FLOATS,
        ),
    ),
    "halving integers is linear": (
        "rule is wrong",
        lambda: unary(writing(lambda x: x / 2), linear="x", kernel_options={"dtypes": [*sw.FLOATS, np.int64]}),
    ),
    "the max of nothing is zero": (
        "rule is wrong",
        lambda: unary(writing(lambda x: x.max() if x.size else 0), "n c -> ", scalar, summed="n c", combine="max"),
    ),
    "a collective op forgets the other ranks": (
        "depends on the layout",
        lambda: as_collective(lambda piece: piece._replace(array=piece.array.cumsum())),
    ),
    "a collective op would hang": ("raises", lambda: as_collective(only_rank_zero_reduces)),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_op_is_caught(fault):
    message, make = WRONG[fault]
    with pytest.raises(CheckError) as caught:
        check_op(make())
    headline = str(caught.value).splitlines()[0]
    assert headline.startswith("suspect: ") and any(option in headline for option in message.split("|"))


def test_the_same_ops_pass_once_they_are_right():
    assert check_op(unary(writing(lambda x: x.cumsum(1)), whole="c")).strategies
    assert check_op(affine(Factors("m k, k n, n -> m n", summed="k", added="b", linear="x | w"))).strategies
    assert check_op(unary(writing(np.exp), grad=lambda grad, out: grad * out)).derivatives == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: unary(writing(lambda x: x + 1e5), grad=lambda grad: grad),
        lambda: unary(writing(lambda x: np.where(x > 0, x, -np.inf)), grad=lambda grad, x: sw.where(x > 0, grad, 0)),
        lambda: unary(writing(np.exp), infer=only_float32, grad=lambda grad, out: grad * out),
    ],
    ids=["a large offset", "an infinite mask", "float32 only"],
)
def test_no_false_alarm(make):
    assert check_op(make()).derivatives == 2


@pytest.mark.parametrize(
    ("rule", "shapes", "unsplit"),
    [
        ("n c -> n c", [(5, 1)], ["c"]),
        ("n c -> n c", [(1, 1), (0, 1)], ["c", "n"]),
        ("n c -> n c", [(5, 1), (1, 2)], []),
        ("... c -> ... c", [(4,)], ["..."]),
        ("... c -> ... c", [(4,), (1, 1, 4)], ["..."]),
        ("... c -> ... c", [(4,), (2, 1, 4)], []),
        ("n _ -> n _", [(5, 1)], []),
    ],
)
def test_a_factor_that_no_sample_splits_is_named(rule, shapes, unsplit):
    report = check_op(unary(writing(np.exp), rule), [(shape,) for shape in shapes])
    assert report.unsplit_factors == unsplit
    assert re.findall(r"factor '(\S+)' was never split", str(report)) == unsplit


def test_a_wrong_rule_passes_only_with_its_factor_named():
    cumsum = writing(lambda x: x.cumsum(1))
    assert check_op(unary(cumsum, shape=(5, 1))).unsplit_factors == ["c"]
    assert check_op(unary(cumsum, shape=(5, 1), whole="c")).unsplit_factors == []


def test_the_factor_of_an_operand_that_no_sample_gives_is_named():
    @sw.op(spmd=lambda x, extra: Factors("n, k -> n", summed="k", added="x"), samples=[((5,),)])
    def suspect(x: Meta, extra: Meta | None = None) -> Meta:
        return x

    suspect.kernel("cpu")(lambda x, extra, out: np.add(x, 0 if extra is None else extra.max(initial=0), out))
    assert check_op(suspect).unsplit_factors == ["k"]


def test_the_counterexample_is_the_smallest():
    with pytest.raises(CheckError) as caught:
        check_op(unary(writing(lambda x: x.cumsum(1)), shape=(9, 8)))
    for part in (
        "suspect(x=float64[1, 2])",
        "mesh of shape (2,)",
        "x as [Shard(dim=1)], dimension 1 split at (0, 1, 2)",
    ):
        assert part in str(caught.value)


def test_what_cannot_be_checked_fails_or_is_reported():
    op = unary(writing(np.exp))
    for samples in ([], [((1000, 1000),)]):
        with pytest.raises(CheckError, match="needs samples"):
            check_op(op, samples)
    op.kernel("cuda", dtypes=["float32"])(lambda x, out: None)
    assert "not run: cuda float32" in str(check_op(op))
    op.kernel("cpu", dtypes=["int8"])(writing(lambda x: x))
    with pytest.raises(CheckError, match="no sample reaches the kernel for cpu float32 float64"):
        check_op(op, [(np.ones((2, 2), np.int8),)])


def test_the_command_checks_and_lists_without_mpi():
    without_mpi = "import sys; sys.modules['mpi4py'] = None; from shardwise._cli.main import main; sys.exit(main())"
    checked = run_python("-c", without_mpi, "check", "max", "reshard")
    assert (checked.returncode, checked.stdout.splitlines()[-1]) == (0, "2 passed, 0 failed")
    listed = run_python("-m", "shardwise", "ops").stdout.splitlines()
    assert len(listed) == len(dir(sw.ops)) + 1
    (row,) = (" ".join(row.split()) for row in listed if row.startswith("layer_norm "))
    assert row == "layer_norm shardwise.plugins.nn cpu cuda float32 float64 Factors('... c, c, c -> ... c', whole='c')"
    unknown = run_python("-m", "shardwise", "check", "nothing")
    assert unknown.returncode == 2 and "no op is named 'nothing'" in unknown.stderr
