"""A pipeline's loss and gradients against those of the same stages and loss function on the whole batch."""

import numpy as np
import pytest
from support.helpers import WORLD, assert_close, line

import shardwise as sw
from shardwise import Replicate, Shard, nn
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

rng = np.random.default_rng(0)
X, Y, SEQUENCES = rng.standard_normal((7, 3)), rng.standard_normal((7, 3)), rng.standard_normal((7, 4, 3))
LABELS, PADDED = np.array([0, 0, 0, 1, 2, 2, 1]), np.array([-100, -100, 0, -100, 2, 2, 1])
TOKENS, CLASS_WEIGHTS = rng.integers(3, size=(7, 4)) * (np.arange(4) < np.arange(7)[:, None] - 1), np.array([1.0, 5, 9])
FIRST, OTHERS = sw.ProcessMesh([0]), sw.ProcessMesh(range(WORLD > 1, WORLD))


@pytest.fixture(autouse=True)
def float64(fresh_state):
    sw.set_default_dtype(np.float64)


class Last(nn.Module):
    def __init__(self, finish=lambda h: h):
        self.layer, self.finish, self.passes_ahead = nn.Linear(3, 3), finish, 0

    def forward(self, x, nothing=None):
        self.passes_ahead += self.layer.weight.grad is None
        return self.finish(self.layer(x))


def everywhere(tensor):
    return sw.reshard(tensor, line(), [Replicate()])


def check(loss_fn, inputs, targets, last=None, first=None):
    """It must also keep to 1F1B, and so start backward before its last forward pass."""
    modules = [first or nn.Linear(3, 3), last or Last(), *[loss_fn] * isinstance(loss_fn, nn.Module)]
    hidden = modules[0](sw.tensor(inputs))
    whole = tuple(map(sw.tensor, targets)) if isinstance(targets, tuple) else sw.tensor(targets)
    expected = loss_fn(modules[1](*hidden if isinstance(hidden, tuple) else [hidden]), whole)
    slopes = sw.grad(expected, [p for module in modules for p in module.parameters()])
    for module, mesh in zip(modules, (FIRST, OTHERS, OTHERS), strict=False):
        sw.shard_layer(module, mesh)
    modules[1].passes_ahead = 0
    pipeline = sw.Pipeline(modules[:2], loss_fn, 3)
    split = targets if isinstance(targets, tuple) else sw.shard_tensor(targets, OTHERS, [Shard(0)])
    assert_close(pipeline.step(inputs, split), expected)
    for parameter, slope in zip((p for module in modules for p in module.parameters()), slopes, strict=True):
        assert_close(everywhere(parameter.grad), slope)
    with sw.no_grad():
        assert_close(pipeline.step(inputs, targets), expected)
    assert modules[1].passes_ahead < 3


def masked_mean(logits, y):
    losses = -sw.take_along_axis(F.log_softmax(logits), y.clip(min=0)[..., None])[..., 0]
    return (losses * (y >= 0)).sum() / (y >= 0).sum()


LOSSES = {
    "class weights": (lambda o, y: F.cross_entropy(o, y, CLASS_WEIGHTS), X, LABELS),
    "a list of weights": (lambda o, y: F.cross_entropy(o, y, [0.1, 5, 9], label_smoothing=0.1), X, PADDED),
    "another ignored label": (lambda o, y: F.cross_entropy(o, y, ignore_index=0), SEQUENCES, TOKENS),
    "nll": (lambda o, y: F.nll_loss(F.log_softmax(o), y, CLASS_WEIGHTS, 2), X, LABELS),
    "a fused projection": (
        lambda o, y: 3 * F.linear_cross_entropy(o[:, :-1], Y.T, y[:, 1:], logit_scale=0.5, ignore_index=0),
        SEQUENCES,
        TOKENS,
    ),
    "a fused sum": (lambda o, y: F.linear_cross_entropy(o, Y.T, y, reduction="sum"), X, PADDED),
    "a sum": (lambda o, y: F.cross_entropy(o, y, reduction="sum"), X, PADDED),
    "a sum over a length": (lambda o, y: F.l1_loss(o, y, reduction="sum") / len(y), X, Y),
    "batchmean": (lambda o, y: F.kl_div(F.log_softmax(o), F.softmax(y), reduction="batchmean"), X, Y),
    "bce": (lambda o, y: F.binary_cross_entropy_with_logits(o, y > 0, pos_weight=CLASS_WEIGHTS), X, Y),
    "terms with their own denominators": (
        lambda o, y: 2 * F.cross_entropy(o, y[0], CLASS_WEIGHTS) - F.mse_loss(o, y[1]) / 3 + 1,
        X,
        (PADDED, Y),
    ),
    "shifted and flattened": (
        lambda o, y: F.cross_entropy(o[:, :-1].reshape(-1, 3), y[:, 1:].flatten(), ignore_index=0),
        SEQUENCES,
        TOKENS,
    ),
    "a z-loss": (lambda o, y: F.cross_entropy(o, y, CLASS_WEIGHTS) + o.logsumexp(-1).square().mean(), X, LABELS),
    "a masked mean of one's own": (lambda o, y: masked_mean(o, y) + F.cross_entropy(o, y, CLASS_WEIGHTS), X, PADDED),
    "a mask": (lambda o, y: F.cross_entropy(o[y > 0], y[y > 0], CLASS_WEIGHTS), X, LABELS),
    "remapped labels": (lambda o, y: F.cross_entropy(o, sw.where(y == 0, -100, y)), SEQUENCES, TOKENS),
    "time-major, with lengths spelled out": (
        lambda o, y: F.cross_entropy(o.swapaxes(0, 1).reshape(-1, 3), y.T.reshape(4 * len(y)), CLASS_WEIGHTS),
        SEQUENCES,
        TOKENS,
    ),
    "a mean for each sample": (
        lambda o, y: sum(F.cross_entropy(o[i], y[i], CLASS_WEIGHTS) for i in range(len(y))) / len(y),
        SEQUENCES,
        TOKENS,
    ),
    "labels from NumPy": (lambda o, y: F.cross_entropy(o, y.numpy()), X, PADDED),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_the_whole_batchs_and_keeps_the_schedule(name):
    check(*LOSSES[name])


class Learned(nn.Module):
    def __init__(self):
        self.head, self.log_variance = nn.Linear(3, 3), nn.Parameter(0.3)

    def forward(self, output, y):
        fit = F.cross_entropy(output @ self.head.weight.T + self.head.bias, y, CLASS_WEIGHTS)
        return fit * (-self.log_variance).exp() + self.log_variance + self.head.weight.square().sum()


def test_a_loss_with_parameters():
    check(Learned(), X, PADDED)


class Head(nn.Linear):
    def forward(self, output, y):
        """The second term trains only the head."""
        terms = (
            F.linear_cross_entropy(x, self.weight, y, bias=self.bias, ignore_index=0) for x in (output, output.detach())
        )
        return sum(terms)


def test_a_fused_projection_with_parameters():
    check(Head(3, 5), SEQUENCES, TOKENS)


class WithNone(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


def test_none_is_passed_on():
    check(F.mse_loss, X, Y, first=WithNone(3, 3))
    stages = [WithNone(3, 3), Last(lambda h: (h, None))]
    expected = stages[1](*stages[0](X))[0]
    output, nothing = sw.Pipeline([*map(sw.shard_layer, stages, (FIRST, OTHERS))], F.mse_loss, 2)(X)
    assert nothing is None
    assert_close(everywhere(output), expected)


def test_the_function_runs_once_on_each_micro_batch_and_may_read_what_the_stage_kept():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.kept = (output := super().forward(x)).square().mean()
            return output

    def loss_fn(output, y):
        seen.append(output.argmax(-1).tolist())
        return F.cross_entropy(output, y, CLASS_WEIGHTS) + layer.kept

    layer, seen = Keeping(3, 3), []
    expected = loss_fn(layer(X), LABELS)
    slope = sw.grad(expected, layer.weight)[0]
    assert_close(sw.Pipeline([layer], loss_fn, 2).step(X, LABELS), expected)
    assert_close(layer.weight.grad, slope)
    assert seen[1:] == [seen[0][:3], seen[0][3:]]


def test_weight_fn_averages_the_micro_batches_own_losses():
    layer = nn.Linear(3, 3)
    roots = [F.mse_loss(layer(X[part]), Y[part]).sqrt() for part in (np.s_[:3], np.s_[3:])]
    pipeline = sw.Pipeline([layer], lambda o, y: F.mse_loss(o, y).sqrt(), 2, weight_fn=len)
    assert_close(pipeline.step(X, Y), expected := (3 * roots[0] + 4 * roots[1]) / 7)
    assert_close(layer.weight.grad, sw.grad(expected, layer.weight)[0])


def test_weights_that_cannot_be_foreseen_are_refused_on_all_ranks():
    stages = [sw.shard_layer(nn.Linear(3, 3), mesh) for mesh in (FIRST, OTHERS)]
    with pytest.raises(ValueError, match=r"^Pipeline.*pass weight_fn"):
        sw.Pipeline(stages, lambda o, y: F.cross_entropy(o, y.numpy(), CLASS_WEIGHTS), 3).step(X, LABELS)


def test_16_bit_losses_are_added_up_without_rounding():
    values = sw.tensor(rng.random((48, 1)) + 1, "bfloat16")
    loss = sw.Pipeline([nn.Identity()], F.l1_loss, 48).step(values, sw.zeros_like(values))
    assert_close(loss, values.numpy().astype(np.float64).mean(), 1e-6)


@pytest.mark.slow
def test_512_bfloat16_micro_batches_give_gradient_1():
    tied, own = (nn.Linear(1, 1, bias=False).to("bfloat16") for _ in range(2))
    for layer, mesh in ((tied, FIRST), (own, OTHERS)):
        sw.shard_layer(layer, mesh).weight.assign(1)
    samples = sw.ones((512, 1), dtype="bfloat16")
    last = sw.shard_layer(nn.Sequential(own, tied), OTHERS)
    assert sw.Pipeline([tied, last], lambda o, y: o.mean(), 512).step(samples, samples).item() == 1
    assert [everywhere(layer.weight.grad).item() for layer in (tied, own)] == [2, 1]
