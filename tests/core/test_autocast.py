"""Mixed precision: which ops are cast, and that values and gradients are those of casts written by hand."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.helpers import WORLD, all_placements, line, place

import shardwise as sw
from shardwise import Replicate, Shard, nn, optim
from shardwise.core import composite
from shardwise.core.opdef.schema import DeclarationError
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

X, W, B = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((11, 7), (7, 5), (5,)))


def rounded(array, dtype=bfloat16):
    return array.astype(dtype).astype(np.float64)


def near(found, expected, error):
    """Within `error` of the largest entry."""
    found, expected = (np.asarray(x).astype(float) for x in (found, expected))
    assert found.shape == expected.shape and abs(found - expected).max() <= error * abs(expected).max()


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_a_product_rounds_its_operands_and_result_but_no_sum_on_any_layout(dtype):
    seed = rounded(X[:, :5], dtype)
    for of_x in all_placements(line(), 2):
        for of_w in all_placements(line(), 2, partial=False):
            x, w, b = place(X, line(), of_x, True), place(W, line(), of_w, True), place(B, line(), [Replicate()], True)
            given, matrix = rounded(x.numpy(), dtype), rounded(W, dtype)
            with sw.autocast(dtype):
                y = F.linear(x, w, b)
            y.backward(seed)
            assert (y.dtype, w.grad.dtype, b.grad.dtype, x.grad.dtype) == (dtype, *["float32"] * 3)
            near(y, rounded(given @ matrix + rounded(B, dtype), dtype), 1e-6)
            near(w.grad, given.T @ seed, 1e-6)
            near(b.grad, seed.sum(0), 1e-6)
            near(x.grad, seed @ matrix.T, 1e-6)


def test_which_ops_are_cast():
    x, w, labels = sw.tensor(X), sw.tensor(W), sw.tensor(np.arange(11) % 5)
    with sw.autocast():
        h = x @ w
        narrow = [h, F.gelu(h), h * 2, sw.einsum("ij,jk", x, w), F.scaled_dot_product_attention(x, x, x), h.T @ x]
        wide = [h.sum(), h.mean(0), h.var(), F.softmax(h), F.cross_entropy(h, labels), F.mse_loss(h, h), h + x[:, :5]]
        wide += [x.exp(), F.layer_norm(x), F.linear_cross_entropy(h, w[:5], labels), labels[:7] @ w]
        assert (x.astype("float64") @ w).dtype == np.float64 and (labels @ labels).dtype == labels.sum().dtype
    assert {y.dtype.name for y in narrow} == {"bfloat16"} and {y.dtype.name for y in wide} == {"float32"}
    assert ((x @ w).dtype, h.sum().dtype) == (np.float32, bfloat16)


def test_blocks_nest_and_it_decorates():
    x = sw.tensor(X)

    @sw.autocast("float16")
    def dtypes():
        found = [(x @ W).dtype]
        for options in ({"dtype": "bfloat16"}, {"enabled": False}):
            with sw.autocast(**options):
                found.append((x @ W).dtype)
        return [*found, (x @ W).dtype]

    assert dtypes() == dtypes() == [np.float16, bfloat16, np.float32, np.float16]


@pytest.mark.parametrize("dtype", ["cpu", "float32", None])
def test_a_wrong_dtype(dtype):
    with pytest.raises(TypeError, match='must be "bfloat16" or "float16"'), sw.autocast(dtype):
        pass


def test_an_op_is_cast_as_a_whole_and_as_it_declares():
    @composite()
    def gram(x: sw.Tensor, extra: sw.Tensor) -> sw.Tensor:
        return (x.T @ x).sum(0) * (extra.dtype == np.float32)

    x = sw.tensor(X)
    with sw.autocast():
        np.testing.assert_allclose(gram(x, x).numpy(), (X.T @ X).sum(0), rtol=1e-5)
        gram.autocast(rounds="x")
        assert gram(x, x).dtype == bfloat16 and gram(x, x).numpy().any()
    for wrong in ({"rounds": "absent"}, {"rounds": "x", "widens": "x"}):
        with pytest.raises(DeclarationError, match="autocast"):
            gram.autocast(**wrong)


class Model(nn.Module):
    def __init__(self):
        self.norm, self.attention = nn.LayerNorm(8), nn.GroupedQueryAttention(8, 2, rope=nn.RotaryEmbedding(4))
        self.moe, self.head = nn.MoE(8, 12, 4), nn.Linear(8, 5)

    def forward(self, x, labels):
        y, stats = self.moe(x)
        return F.cross_entropy(self.head(x + y + self.attention(self.norm(x))), labels) + stats.balance_loss, stats


def outcome(mesh, run):
    """The loss, the experts' loads and the gradients."""
    sw.manual_seed(0)
    model, data = (
        Model(),
        (np.random.default_rng(1).normal(size=(5, 6, 8)).astype("f4"), np.arange(30).reshape(5, 6) % 5),
    )
    if mesh is not None:
        sw.shard_layer(model, mesh, {"moe.experts.*": [Shard(0)]})
    loss, stats = run(model, *(sw.tensor(x) if mesh is None else sw.shard_tensor(x, mesh, [Shard(0)]) for x in data))
    return loss.numpy(), stats.tokens_per_expert.numpy(), *(p.grad.numpy() for p in model.parameters())


def backward_of(forward):
    def run(model, *data):
        loss, stats = forward(model, *data)
        loss.backward()
        return loss, stats

    return run


CAST = backward_of(sw.autocast()(Model.__call__))


def test_a_model_is_near_float32_routes_as_it_does_and_gives_the_one_process_answer():
    plain, alone, split = outcome(None, backward_of(Model.__call__)), outcome(None, CAST), outcome(line(), CAST)
    assert (alone[1] == plain[1]).all() and alone[0] != plain[0]
    for exact, expected, found in zip(plain, alone, split, strict=True):
        assert found.dtype == exact.dtype
        near(expected, exact, 0.03)
        near(found, expected, 0.01)


def test_backward_and_recompute_are_the_same_inside_the_block_and_outside():
    expected = outcome(line(), CAST)
    for run in (sw.autocast()(backward_of(Model.__call__)), backward_of(sw.autocast()(sw.recompute))):
        for found, wanted in zip(outcome(line(), run), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_routed_rows_travel_in_16_bits():
    def sent(run):
        with sw.trace() as trace:
            outcome(line(), run)
        return sum(each.nbytes for each in trace.collectives if each.kind == "all_to_all" and each.shape[-1] == 8)

    plain = sent(backward_of(Model.__call__))
    assert 2 * sent(CAST) == plain and (plain > 0) == (WORLD > 1)


def test_a_pipeline_passes_on_the_terms_of_a_partial_sum_unrounded():
    first, second = nn.Linear(2, 1, bias=False), nn.Linear(1, 1, bias=False)
    first.weight.assign(np.array([[255], [-254]], "f4")), second.weight.assign(1)
    sw.shard_layer(first, line(), {"weight": [Shard(0)]}), sw.shard_layer(second, line())
    with sw.autocast(), sw.no_grad():
        y = sw.Pipeline([first, second], lambda y, _: y.sum(), 1)(sw.full((2, 2), 129.0, mesh=line()))
    assert y.astype("float32").tolist() == [[129], [129]]


def test_experts_of_ones_own_are_cast_like_any_module():
    seen = set()

    class Expert(nn.Linear):
        def forward(self, rows):
            h = super().forward(rows)
            seen.add((self.weight.dtype.name, h.dtype.name, F.softmax(h).dtype.name))
            return h * X[0] if len(rows) % 2 else h

    layer = sw.shard_layer(nn.MoE(7, 1, 4, experts=[Expert(7, 7) for _ in range(4)]), line())
    x = sw.shard_tensor(X, line(), [Shard(0)])
    with sw.autocast():
        y = layer(x)[0]
    assert seen == {("float32", "bfloat16", "float32")}
    near(y, layer(x)[0], 0.02)


def test_an_optimizer_is_never_cast():
    def stepped(enabled):
        w = nn.Parameter(sw.tensor(W))
        w.grad = sw.tensor(X[:7, :5])
        with sw.autocast(enabled=enabled):
            optim.Muon([w]).step()
        return w.numpy()

    np.testing.assert_array_equal(stepped(True), stepped(False))
