"""A pipeline's loss and gradients against those of the same stages and loss function on the whole batch."""

import dataclasses

import numpy as np
import pytest
from helpers import RANK, WORLD, assert_close, line

import shardwise as sw
from shardwise import Replicate, Shard, nn
from shardwise.nn import functional as F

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
    """Returns how many forward passes the last stage made before its first backward one."""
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
    return modules[1].passes_ahead


def masked_mean(logits, y):
    losses = -sw.take_along_axis(F.log_softmax(logits), y[..., None])[..., 0]
    return (losses * (y != 0)).sum() / (y != 0).sum().clip(min=1)


SUMS = {
    "class weights": (lambda o, y: F.cross_entropy(o, y, CLASS_WEIGHTS), X, LABELS),
    "a list of weights": (lambda o, y: F.cross_entropy(o, y, [0.1, 5, 9], label_smoothing=0.1), X, PADDED),
    "another ignored label": (lambda o, y: F.cross_entropy(o, y, ignore_index=0), SEQUENCES, TOKENS),
    "nll": (lambda o, y: F.nll_loss(F.log_softmax(o), y, CLASS_WEIGHTS, 2), X, LABELS),
    "a sum": (lambda o, y: F.cross_entropy(o, y, reduction="sum"), X, PADDED),
    "a sum over a length": (lambda o, y: F.l1_loss(o, y, reduction="sum") / len(y), X, Y),
    "a mean times a length": (lambda o, y: F.huber_loss(o, y) * len(y), X, Y),
    "a mean that counts padding": (lambda o, y: F.cross_entropy(o, y, reduction="none").mean(), X, PADDED),
    "batchmean": (lambda o, y: F.kl_div(F.log_softmax(o), F.softmax(y), reduction="batchmean"), X, Y),
    "bce": (lambda o, y: F.binary_cross_entropy_with_logits(o, y > 0, pos_weight=CLASS_WEIGHTS), X, Y),
    "terms with their own denominators": (
        lambda o, y: 2 * F.cross_entropy(o, y[0], CLASS_WEIGHTS) - F.mse_loss(o, y[1]) / 3 + o.abs().sum() + 1,
        X,
        (PADDED, Y),
    ),
    "shifted and flattened": (
        lambda o, y: F.cross_entropy(o[:, :-1].reshape(-1, 3), y[:, 1:].flatten(), ignore_index=0),
        SEQUENCES,
        TOKENS,
    ),
    "a z-loss": (lambda o, y: F.cross_entropy(o, y) + o.logsumexp(-1).square().mean(), X, PADDED),
    "a masked mean": (masked_mean, SEQUENCES, TOKENS),
    "statistics of the targets": (lambda o, y: (o - (y - y.mean(0)) / y.std()).square().mean(0).sum(), X, Y),
}
OTHER_LOSSES = {
    "a root": (lambda o, y: F.mse_loss(o, y).sqrt(), X, Y),
    "a ratio": (lambda o, y: (o * y).sum() / o.square().sum(), X, Y),
    "a maximum": (lambda o, y: (o - y).max(), X, Y),
    "pairs of samples": (lambda o, y: F.cross_entropy(o @ o.T, y), X, LABELS),
    "neighbours": (lambda o, y: F.mse_loss(o[1:], o[:-1]), X, Y),
    "a softmax over samples": (lambda o, y: (F.softmax(o, 0) * y).sum(), X, Y),
    "centred outputs": (lambda o, y: F.mse_loss(o - o.mean(0), y), X, Y),
    "a mask": (lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0]), X, PADDED),
    "positions": (lambda o, y: -F.log_softmax(o)[np.arange(len(y)), y].mean(), X, LABELS),
    "a value that is read": (lambda o, y: F.mse_loss(o, y) / o.abs().mean().item(), X, Y),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_over_samples_keep_the_schedule(name):
    assert check(*SUMS[name]) == OTHERS.contains(RANK)


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_any_other_loss_waits_for_the_whole_batch(name):
    assert check(*OTHER_LOSSES[name]) == 3 * OTHERS.contains(RANK)


class Learned(nn.Module):
    def __init__(self):
        self.head, self.log_variance = nn.Linear(3, 3), nn.Parameter(0.3)

    def forward(self, output, y):
        fit = F.cross_entropy(output @ self.head.weight.T + self.head.bias, y, CLASS_WEIGHTS)
        return fit * (-self.log_variance).exp() + self.log_variance + self.head.weight.square().sum()


def test_a_loss_with_parameters():
    assert check(Learned(), X, PADDED) == OTHERS.contains(RANK)


@dataclasses.dataclass
class Answer:
    logits: sw.Tensor
    more: dict


@pytest.mark.parametrize("power", [1, 2])
def test_nested_results_with_flattened_samples_and_a_statistic(power):
    def loss_fn(answer, y):
        assert answer.more["cache"] is None
        return F.cross_entropy(answer.logits, y.flatten(), CLASS_WEIGHTS) ** power + answer.more["size"]

    last = Last(lambda h: Answer(h.reshape(-1, 3), {"cache": None, "size": h.square().mean()}))
    check(loss_fn, SEQUENCES, TOKENS, last)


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


def test_the_function_sees_each_batch_once_and_may_keep_its_terms():
    seen = []

    def loss_fn(output, y):
        seen.append((len(y), F.mse_loss(output, y).detach(), output))
        return F.l1_loss(output, y)

    layer = nn.Linear(3, 3)
    sw.Pipeline([layer], loss_fn, 3).step(X, Y)
    ((samples, term, output),) = seen
    assert samples == 7
    assert_close(term, F.mse_loss(layer(X), Y))
    with pytest.raises(RuntimeError, match="read it within loss_fn"):
        output.numpy()


def test_weight_fn_averages_the_micro_batches_own_losses():
    layer = nn.Linear(3, 3)
    roots = [F.mse_loss(layer(X[part]), Y[part]).sqrt() for part in (np.s_[:3], np.s_[3:])]
    pipeline = sw.Pipeline([layer], lambda o, y: F.mse_loss(o, y).sqrt(), 2, weight_fn=len)
    assert_close(pipeline.step(X, Y), expected := (3 * roots[0] + 4 * roots[1]) / 7)
    assert_close(layer.weight.grad, sw.grad(expected, layer.weight)[0])


def test_results_that_do_not_join_are_refused():
    for finish in (lambda h: h[h > 0], lambda h: (h, object())):
        with pytest.raises((TypeError, ValueError), match=r"^Pipeline.*pass weight_fn"):
            sw.Pipeline([Last(finish)], lambda o, y: o.mean(), 3).step(X, Y)


def test_a_16_bit_loss_is_accumulated_in_float32():
    values = sw.tensor(rng.random((48, 1)) + 1, "bfloat16")
    for loss_fn in (lambda o, y: F.l1_loss(o, y), lambda o, y: o.sum() / 48):
        loss = sw.Pipeline([nn.Identity()], loss_fn, 16).step(values, sw.zeros_like(values))
        assert_close(loss, values.numpy().astype(np.float64).mean(), 1e-6)


def test_512_bfloat16_micro_batches_give_gradient_1():
    tied, own = (nn.Linear(1, 1, bias=False).to("bfloat16") for _ in range(2))
    for layer, mesh in ((tied, FIRST), (own, OTHERS)):
        sw.shard_layer(layer, mesh).weight.assign(1)
    samples = sw.ones((512, 1), dtype="bfloat16")
    last = sw.shard_layer(nn.Sequential(own, tied), OTHERS)
    assert sw.Pipeline([tied, last], lambda o, y: o.mean(), 512).step(samples, samples).item() == 1
    assert [everywhere(layer.weight.grad).item() for layer in (tied, own)] == [2, 1]
