import gc

import numpy as np
import pytest
from support.helpers import assert_close

import shardwise as sw
from shardwise import nn
from shardwise.nn import functional as F


def network():
    sw.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 17), nn.GELU(), nn.Dropout(), nn.Linear(17, 3)).to(np.float64)


def results(wrap, order):
    layer, x = network(), sw.randn((5, 3), dtype=np.float64, requires_grad=True)
    first, second = wrap(lambda x, scale: (wrap(layer, x) * scale, wrap(layer, x.tanh())), x, scale=2)
    loss = (first * second).sum()
    if order == 2:
        loss = sw.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return [loss, x.grad, *(parameter.grad for parameter in layer.parameters()), sw.rand(2)]


@pytest.mark.parametrize("order", [1, 2])
def test_nested_with_dropout_and_parameters_that_are_no_arguments(order):
    plain = results(lambda function, *arguments, **options: function(*arguments, **options), order)
    for found, expected in zip(results(sw.recompute, order), plain, strict=True):
        assert_close(found, expected, 1e-12)


def test_it_keeps_no_intermediate_value_and_runs_once_more():
    def hidden_values():
        return sum(issubclass(type(value), sw.Tensor) and value.shape == (5, 17) for value in gc.get_objects())

    layer, x, calls = network(), sw.ones((5, 3), dtype=np.float64), []
    gc.collect()
    y = sw.recompute(lambda: calls.append(1) or layer(x))
    assert not hidden_values()
    y.sum().backward()
    assert not hidden_values() and len(calls) == 2 and layer[0].weight.grad is not None
    y = layer(x)
    assert hidden_values()


def test_a_change_before_backward_is_an_error():
    layer, x = network(), sw.ones((5, 3), dtype=np.float64)
    for change, message in [
        (lambda: layer[0].bias.assign(1), "overwritten"),
        (lambda: x.assign(2), "overwritten"),
        (layer.eval, "other ops"),
        (layer.train, "other ops"),
    ]:
        y = sw.recompute(layer, x)
        change()
        with pytest.raises(RuntimeError, match=f"recompute.*{message}"):
            y.sum().backward()


def test_without_gradients_it_is_a_call():
    with sw.no_grad():
        assert not sw.recompute(F.relu, sw.ones(1, requires_grad=True)).requires_grad


def test_other_values_in_the_second_run_are_an_error():
    x = sw.ones((5, 3))
    for layer in [nn.Linear(3, 3), nn.Linear(3, 3)]:
        x = sw.recompute(lambda h: layer(h), x)  # noqa: B023  (the mistake under test)
    with pytest.raises(RuntimeError, match="loop variable"):
        x.sum().backward()


def test_an_array_argument_may_be_reused():
    weight, batch = sw.ones(2, requires_grad=True), np.float32([1, 2])
    y = sw.recompute(sw.multiply, weight, batch)
    batch[:] = 0
    assert sw.grad(y.sum(), weight)[0].tolist() == [1, 2]


@pytest.mark.parametrize("value", [1.0, 0.0], ids=["in the result", "only in the gradient"])
def test_one_changed_entry_is_an_error(value):
    x, mask = sw.full(100_000, value, requires_grad=True), np.ones(100_000, np.float32)
    y = sw.recompute(lambda x: x * mask, x)
    mask[12_345] = np.nextafter(np.float32(1), 2)
    with pytest.raises(RuntimeError, match="other values"):
        y.sum().backward()


class Centring(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(2, 2)
        self.register_buffer("mean", sw.zeros(2))
        self.register_buffer("count", sw.zeros(()))

    def forward(self, x):
        y = (self.layer(x) - self.mean).square() + self.count
        with sw.no_grad():
            self.mean = (self.mean + x.mean(0)) / 2
            self.count.assign(self.count + 1)
        return y


def test_state_changes_once():
    def outcome(wrap):
        sw.manual_seed(0)
        layer = Centring()
        wrap(lambda x: wrap(layer, wrap(layer, x)), sw.ones((3, 2))).sum().backward()
        return layer.count.item(), layer.mean.tolist(), layer.layer.weight.grad.tolist()

    assert outcome(sw.recompute) == outcome(lambda function, x: function(x))
