import copy
import json

import numpy as np
import pytest
from support import formulas
from support.helpers import assert_close

import shardwise as sw
from shardwise import optim

rng = np.random.default_rng(0)
START, GRADS = rng.standard_normal((3, 5)), rng.standard_normal((6, 3, 5))


def run(optimizer, parameter, grads):
    for grad in grads:
        (parameter * grad).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd(momentum):
    parameter, expected, velocity = sw.tensor(START, requires_grad=True), START, 0
    run(optim.SGD([parameter], lr=0.1, momentum=momentum), parameter, GRADS)
    for grad in GRADS:
        velocity = momentum * velocity + grad
        expected = expected - 0.1 * velocity
    assert_close(parameter, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-12)])
def test_adamw_with_a_changing_rate(dtype, tolerance):
    parameter, expected, m, v = sw.tensor(START, dtype, requires_grad=True), START, 0, 0
    optimizer = optim.AdamW([parameter], betas=(0.8, 0.99), eps=1e-3, weight_decay=0.1)
    for step, grad in enumerate(GRADS, start=1):
        optimizer.lr = lr = 0.1 / step
        run(optimizer, parameter, [grad])
        m, v = 0.8 * m + 0.2 * grad, 0.99 * v + 0.01 * grad**2
        expected = expected * (1 - lr * 0.1) - lr * m / (1 - 0.8**step) / (np.sqrt(v / (1 - 0.99**step)) + 1e-3)
    assert_close(parameter, expected, tolerance)


def test_groups_and_parameters_without_gradients():
    a, b, idle = (sw.zeros(1, requires_grad=True) for _ in range(3))
    optimizer = optim.SGD([{"params": [a, idle]}, {"params": b, "lr": 2}], lr=1)
    (a + b).sum().backward()
    optimizer.step()
    assert [tensor.item() for tensor in (a, b, idle)] == [-1, -2, 0]


@pytest.mark.parametrize(
    ("make", "make_other"),
    [
        (lambda p: optim.AdamW([p], lr=0.1, betas=(0.5, 0.9)), lambda p: optim.AdamW([p])),
        (lambda p: optim.SGD([p], lr=0.1, momentum=0.9), lambda p: optim.SGD([p], lr=1)),
    ],
)
def test_a_loaded_optimizer_carries_on_alike(make, make_other):
    first = sw.tensor(START, requires_grad=True)
    optimizer = make(first)
    live = optimizer.state_dict()["state"]["0"]
    run(optimizer, first, GRADS[:3])
    assert live and all(slot is optimizer.state_dict()["state"]["0"][name] for name, slot in live.items())
    second = sw.tensor(first, requires_grad=True)
    resumed = make_other(second)
    resumed.load_state_dict(optimizer.state_dict())
    run(optimizer, first, GRADS[3:])
    run(resumed, second, GRADS[3:])
    assert first.tolist() == second.tolist()


def test_clipping():
    a, b = sw.zeros(1, requires_grad=True), sw.zeros((), dtype=np.float64, requires_grad=True)
    assert optim.clip_grad_norm_([a, b], 1.0).item() == 0
    (3 * a + 4 * b).sum().backward()
    assert optim.clip_grad_norm_([a, b], float("inf")).item() == 5
    assert optim.clip_grad_norm_([a, b, a], 1.0).item() == 5
    assert_close(a.grad, [0.6], 1e-7)
    assert_close(b.grad, 0.8)


def test_a_deep_copy_keeps_the_state():
    first = sw.tensor(START, requires_grad=True)
    optimizer = optim.AdamW([first])
    run(optimizer, first, GRADS[:3])
    second, copied = copy.deepcopy((first, optimizer))
    run(optimizer, first, GRADS[3:])
    run(copied, second, GRADS[3:])
    assert first.tolist() == second.tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.1, "betas": (0.8, 0.5), "amsgrad": True, "weight_decay": 0.1}),
        ("Adamax", {"lr": 0.1, "betas": (0.8, 0.5), "eps": 0.01}),
    ],
)
def test_the_classes_follow_the_formulas(name, options):
    parameter, zeros = sw.tensor(START, requires_grad=True), np.zeros(START.shape)
    run(getattr(optim, name)([parameter], **options), parameter, GRADS)
    betas = {"beta1": 0.8, "beta2": 0.5, "beta1_pow": 0.8}
    formula, state = {
        "SGD": (formulas.momentum_, {"velocity": zeros, "mu": 0.8, "use_nesterov": True}),
        "Adagrad": (formulas.adagrad_, {"moment": zeros, "epsilon": 0.01}),
        "Adam": (
            formulas.adam_,
            dict.fromkeys(["moment1", "moment2", "moment2_max"], zeros) | betas | {"beta2_pow": 0.5, "amsgrad": True},
        ),
        "Adamax": (formulas.adamax_, {"moment": zeros, "inf_norm": zeros, "epsilon": 0.01} | betas),
    }[name]
    state["param"] = START
    for step, grad in enumerate(GRADS, start=2):
        state |= formula(**state, grad=grad + options.get("weight_decay", 0) * state["param"], learning_rate=0.1)
        state |= {"beta1_pow": 0.8**step} if name == "Adamax" else {}
    assert_close(parameter, state["param"])


def rates(make, steps):
    optimizer = optim.SGD([{"params": sw.ones(1)}, {"params": sw.ones(1), "lr": 2}], lr=1)
    schedule, found = make(optimizer), []
    for _ in range(steps):
        found.append(optimizer.lr)
        assert optimizer.param_groups[1]["lr"] == 2 * optimizer.lr
        state, schedule = json.dumps(schedule.state_dict()), make(optimizer)
        schedule.load_state_dict(json.loads(state))
        schedule.step()
    return found


def test_schedules_also_when_resumed_at_every_step():
    assert rates(lambda o: optim.WarmupSchedule(o, 4), 6) == [0.25, 0.5, 0.75, 1, 1, 1]
    cosine = rates(lambda o: optim.CosineSchedule(o, 5, warmup_steps=2, final_factor=0.2), 7)
    assert_close(cosine, [0.5, 1, 1, 0.8, 0.4, 0.2, 0.2])
    with pytest.raises(ValueError, match="at least warmup_steps"):
        rates(lambda o: optim.CosineSchedule(o, 1, warmup_steps=2), 1)
