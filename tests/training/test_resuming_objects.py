"""Checkpoints of whole objects, and optimizer state that finds its parameter whatever has changed around it."""

import copy
import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.helpers import RANK, WORLD, assert_close, line, on_rank_0
from support.launching import ROOT

import shardwise as sw
from shardwise import Shard, nn, optim

pytestmark = pytest.mark.ranks

GRADIENTS = {"a": 1, "b": 100, "c": 7}


class Named(nn.Module):
    def __init__(self, names, shape=(2,)):
        for name in names:
            setattr(self, name, nn.Parameter(sw.zeros(shape)))
        sw.shard_layer(self, line())


class Other(Named):
    pass


def sgd(parameters):
    return optim.SGD(parameters, lr=1, momentum=0.5)


def step(optimizer, **parameters):
    """Each parameter gets the gradient of its name. Returns their first entries."""
    sum(GRADIENTS[name] * p.sum() for name, p in parameters.items()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {name: p.numpy().flat[0] for name, p in parameters.items()}


def as_objects(old, new, folder):
    sw.save_state_dict(old, folder)
    sw.load_state_dict(new, folder)


def as_dicts(old, new, folder):
    as_objects(*({name: part.state_dict() for name, part in parts.items()} for parts in (old, new)), folder)


def handed_on(old, new, folder):
    state = {name: part.state_dict() for name, part in new.items()}
    as_objects(old, state, folder)
    for name, part in new.items():
        part.load_state_dict(state[name])


def apart(old, new, folder):
    for name in old:
        as_objects(old[name], new[name], folder)


def in_memory(old, new, folder):
    for name in old:
        new[name].load_state_dict(pickle.loads(pickle.dumps(old[name].state_dict())))


every_way = pytest.mark.parametrize("resume", [as_objects, as_dicts, handed_on, apart, in_memory])


@every_way
@pytest.mark.parametrize("stage", [None, sw.ShardingStage3])
def test_momenta_follow_names(shared_folder, resume, stage):
    old, new = Named("ab"), Named("ba")
    first, second = (sw.shard_optimizer(sgd(model.parameters()), stage and stage("x")) for model in (old, new))
    step(first, a=old.a, b=old.b)
    resume({"model": old, "optimizer": first}, {"model": new, "optimizer": second}, shared_folder)
    assert step(second, a=new.a, b=new.b) == {"a": -2.5, "b": -250}


@every_way
def test_options_and_peak_rates_follow_their_groups(shared_folder, resume):
    def parts(model, groups):
        optimizer = optim.SGD(groups, lr=1)
        return {"schedule": optim.WarmupSchedule(optimizer, 4), "optimizer": optimizer, "model": model}

    old, new = Named("ab"), Named("ab")
    first = parts(old, [{"params": [old.a], "lr": 4, "momentum": 0.5}, {"params": [old.b], "lr": 8}])
    second = parts(new, [{"params": [new.b]}, {"params": [new.a]}])
    step(first["optimizer"], a=old.a, b=old.b)
    resume(first, second, shared_folder)
    second["schedule"].step()
    assert step(second["optimizer"], a=new.a, b=new.b) == {"a": -1 - 2 * 1.5, "b": -200 - 4 * 100}


@every_way
def test_a_tied_weight_is_known_by_any_of_its_names(shared_folder, resume):
    old, new = Named("ab"), Named("bc")
    old.c, new.a = old.a, new.c
    first, second = sgd(old.parameters()), sgd(new.parameters())
    step(first, a=old.a, b=old.b)
    resume({"model": old, "optimizer": first}, {"model": new, "optimizer": second}, shared_folder)
    assert step(second, a=new.a, b=new.b) == {"a": -2.5, "b": -250}


def two_models(kinds, order):
    models = {name: kind("w") for name, kind in zip("ab", kinds, strict=True)}
    return models | {"optimizer": sgd(models[name].w for name in order)}


@every_way
@pytest.mark.parametrize("kinds", [(Named, Other), (Named, Named)])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_models_with_the_same_names(shared_folder, resume, kinds, order):
    old, new = two_models(kinds, "ab"), two_models(kinds, order)
    step(old["optimizer"], a=old["a"].w, b=old["b"].w)
    if resume in (apart, in_memory) and (kinds, order) == ((Named, Named), "ba"):
        with pytest.raises(ValueError, match=r"named 'w'.*cannot be told apart"):
            resume(old, new, shared_folder)
    else:
        resume(old, new, shared_folder)
        assert step(new["optimizer"], a=new["a"].w, b=new["b"].w) == {"a": -2.5, "b": -250}


def test_bare_tensors_are_known_by_their_keys_or_by_given_names(shared_folder):
    old, new, third = ({name: sw.zeros(2, requires_grad=True) for name in order} for order in ("ab", "ba", "ba"))
    first, second, by_name = sgd(old.items()), sgd(new.values()), sgd(third.items())
    step(first, **old)
    as_objects(old | {"optimizer": first}, new | {"optimizer": second}, shared_folder)
    by_name.load_state_dict(first.state_dict())
    assert step(second, **new) == {"a": -2.5, "b": -250} and step(by_name, **third) == {"a": -1.5, "b": -150}


def test_a_wrapper_or_a_deep_copy_hides_no_name():
    old, new = Named("ab"), nn.Sequential(copy.deepcopy(Named("ba")))
    old.child = nn.Module()
    old.child.parent = old
    first, second = sgd(old.parameters()), sgd(new.parameters())
    step(first, a=old.a, b=old.b)
    second.load_state_dict(first.state_dict())
    assert [entry["names"] for entry in second.state_dict()["params"]] == [["0.b"], ["0.a"]]
    assert step(second, a=new[0].a, b=new[0].b) == {"a": -1.5, "b": -150}


def test_state_that_has_no_sure_place_is_refused(shared_folder):
    old, renamed, new = Named("ab"), Named("ac"), Named("ba")
    first = sgd(old.parameters())
    with pytest.raises(ValueError, match="state of parameter 'b' would be lost"):
        sgd(renamed.parameters()).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="grouped otherwise"):
        sgd([{"params": [new.a]}, {"params": [new.b]}]).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="have no name"):
        sgd([sw.zeros(2, requires_grad=True)]).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="pass the optimizer or schedule itself"):
        as_objects(first, dict(sgd(new.parameters()).state_dict()), shared_folder)
    with pytest.raises(ValueError, match=r"state of parameter 'a\.w' would be lost"):
        a, b = Named("w"), Named("w")
        as_objects({"a": a, "b": b, "o": sgd([a.w])}, {"a": a, "b": b, "o": sgd([b.w])}, shared_folder)


@pytest.mark.parametrize("resume", [as_objects, in_memory])
def test_dgc_residuals_follow_names(shared_folder, resume):
    def train(model, optimizer):
        x = sw.shard_tensor(np.random.default_rng(0).random((2, 128), np.float32), line(), [Shard(0)])
        ((x @ model.a - 1).square() + (x @ model.b + 5).square()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.a.tolist(), model.b.tolist()

    old, new = Named("ab", (128, 128)), Named("ba", (128, 128))
    first, second = (optim.DGCMomentum(model.parameters(), 0.01) for model in (old, new))
    train(old, first)
    resume({"model": old, "optimizer": first}, {"model": new, "optimizer": second}, shared_folder)
    assert train(new, second) == train(old, first)


@every_way
def test_schedule_scaler_and_loader_resume(shared_folder, resume):
    def parts():
        optimizer = optim.AdamW(Named("a").parameters(), lr=1, betas=(0.5, 0.75))
        loader = sw.shard_dataloader(range(9), line(), batch_size=2)
        return {"o": optimizer, "s": optim.CosineSchedule(optimizer, 10), "g": optim.GradScaler(), "l": loader}

    old, new = parts(), parts()
    for _ in range(5):
        old["s"].step()
    old["g"] = optim.GradScaler(init_scale=8)
    next(iter(old["l"]))
    resume(old, new, shared_folder)
    assert new["s"].state_dict()["step"] == 5 and new["o"].lr == pytest.approx(0.5)
    assert new["o"].param_groups[0]["betas"] == (0.5, 0.75)
    assert new["g"].get_scale() == 8 and next(iter(new["l"])).tolist() == [2, 3]


def test_what_is_taken_out_of_a_state_is_not_loaded(shared_folder):
    old, new = Named("ab"), Named("ab")
    first, second = sgd(old.parameters()), optim.SGD(new.parameters(), lr=2, momentum=0.9)
    step(first, a=old.a, b=old.b)
    state = second.state_dict()
    del state["param_groups"]["0"]["lr"], state["state"]["1"]
    with pytest.warns(UserWarning, match="2 saved key"):
        as_objects(first, state, shared_folder)
    assert step(second, a=new.a, b=new.b) == {"a": -3, "b": -200}


def test_a_frozen_weight_has_no_state(shared_folder):
    layer = sw.shard_layer(nn.Linear(100, 100, dtype="bfloat16"), line())
    optimizer = optim.AdamW(layer.parameters())
    optimizer.state_dict()
    layer.weight.requires_grad_(False)
    sw.save_state_dict(optimizer, shared_folder)
    assert optimizer.state_dict()["state"]["0"] == {}
    assert sum(path.stat().st_size for path in shared_folder.iterdir()) < 10_000


@every_way
@pytest.mark.parametrize("only_trainable", [False, True])
def test_freezing_and_unfreezing_between_jobs(shared_folder, resume, only_trainable):
    def parts(frozen):
        model = Named("abc")
        getattr(model, frozen).requires_grad_(False)
        return {"model": model, "o": sgd(p for p in model.parameters() if p.requires_grad or not only_trainable)}

    old, new = parts("a"), parts("b")
    step(old["o"], **old["model"].state_dict())
    resume(old, new, shared_folder)
    assert step(new["o"], **new["model"].state_dict()) == {"a": -1, "b": -100, "c": -17.5}


@every_way
def test_a_parameter_that_is_frozen_for_a_while_keeps_its_state(shared_folder, resume):
    old, new = Named("ab"), Named("ab").requires_grad_(False)
    first, second = sgd(old.parameters()), sgd(new.parameters())
    step(first, a=old.a, b=old.b)
    resume({"model": old.requires_grad_(False), "optimizer": first}, {"model": new, "optimizer": second}, shared_folder)
    new.requires_grad_()
    assert step(second, a=new.a, b=new.b) == {"a": -2.5, "b": -250}


def test_state_that_was_not_saved_does_not_outlast_a_load(shared_folder):
    model = Named("a").requires_grad_(False)
    state = {"model": model, "optimizer": sgd(model.parameters())}
    sw.save_state_dict(state, shared_folder)
    step(state["optimizer"], a=model.requires_grad_().a)
    sw.load_state_dict(state, shared_folder)
    assert step(state["optimizer"], a=model.a) == {"a": -1}


def test_zero_3_splits_the_frozen_weights_of_a_model():
    def trained(stage):
        sw.manual_seed(0)
        model = sw.shard_layer(nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 2)), line())
        model[1].requires_grad_(False)
        optimizer = sw.shard_optimizer(sgd(model[0].parameters()), stage, model=model)
        model(sw.randn((4, 2), mesh=line(), placements=[Shard(0)])).square().mean().backward()
        optimizer.step()
        return model

    split, whole = trained(sw.ShardingStage3("x")), trained(None)
    for found, expected in zip(split.parameters(), whole.parameters(), strict=True):
        assert found.placements == [Shard(0)]
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_checkpoint_whose_optimizer_state_has_no_names(as_dict):
    """Written by 2 ranks after one step with gradients 1 and 100, and with slots for the frozen weight too."""
    model = Named(["b", "frozen", "a"], (3,))
    model.frozen.requires_grad_(False)
    optimizer = optim.SGD([{"params": [model.b, model.frozen]}, {"params": [model.a]}], lr=9)
    parts = {"model": model, "optimizer": optimizer, "schedule": optim.WarmupSchedule(optimizer, 4)}
    state = {name: part.state_dict() if as_dict else part for name, part in parts.items()}
    sw.load_state_dict(state, ROOT / "tests" / "data" / "checkpoints" / "version-1-optimizer")
    assert step(optimizer, a=model.a, b=model.b) == {"a": -0.5 - 1.5, "b": -25 - 0.5 * 150}
    parts["schedule"].step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.75, 1.5]


def test_copies_of_a_state_take_a_checkpoint_without_names_or_with_a_frozen_parameters_state(shared_folder):
    old, new = Named("ab"), Named("ab")
    first, second = sgd(old.parameters()), sgd(new.parameters())
    step(first, a=old.a, b=old.b)
    new.a.requires_grad = False
    saved = {name: part for name, part in first.state_dict().items() if name != "params"}
    state = copy.deepcopy(second.state_dict())
    with pytest.warns(UserWarning, match="state.0.velocity"):
        as_objects(saved, state, shared_folder)
    second.load_state_dict(state)
    assert step(second, b=new.b) == {"b": -150}


def test_momenta_follow_names_when_the_weights_go_to_a_copy(shared_folder):
    old, new = Named("ab"), Named("ba")
    first, second = sgd(old.parameters()), sgd(new.parameters())
    step(first, a=old.a, b=old.b)
    weights = copy.deepcopy(new.state_dict())
    as_objects({"model": old, "optimizer": first}, {"model": weights, "optimizer": second}, shared_folder)
    new.load_state_dict(weights)
    assert step(second, a=new.a, b=new.b) == {"a": -2.5, "b": -250}


class Trainer:
    def __init__(self, names, refuses=False):
        self.model, self.seen, self.average, self.refuses = Named(names), {}, np.zeros(2), refuses
        self.optimizer = sgd(self.model.parameters())

    def state_dict(self):
        own = {"seen": self.seen, "average": self.average.copy()}
        return own | {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.seen, self.average = state.pop("seen"), state.pop("average")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.refuses and self.seen:
            raise ValueError("not this one")


def test_objects_of_the_user_s_own_in_lists_and_in_one_another(shared_folder):
    old, new = Trainer("ab"), Trainer("ba")
    old.seen, old.average, new.seen = {3: "x", "y": [1]}, np.ones(2), {"stale": 1}
    step(old.optimizer, a=old.model.a, b=old.model.b)
    state = {"all": [new, nn.ReLU()], "step": 0}
    as_objects({"all": [old, nn.ReLU()], "step": 4}, state, shared_folder)
    assert (new.seen, new.average.tolist(), state["step"]) == (old.seen, [1, 1], 4)
    assert state["all"][0] is new and isinstance(state["all"][1], nn.ReLU)
    assert step(new.optimizer, a=new.model.a, b=new.model.b) == {"a": -2.5, "b": -250}


def test_an_object_that_refuses_on_one_rank_undoes_the_load_on_all(shared_folder):
    def parts(trainer, number):
        extras = {"lazy": nn.Linear(2, 2), "array": np.full(2, number), "step": number}
        return {"random": sw.Generator(number), "trainer": trainer, **extras}

    old, new = parts(Trainer("ab"), 1), parts(Trainer("ba", refuses=RANK == WORLD - 1), 2)
    trainer, untouched = new["trainer"], copy.copy(new["lazy"].weight._initializer)(sw.zeros((2, 2)))
    old["trainer"].seen, old["trainer"].optimizer.lr = {"x": 1}, 5
    step(old["trainer"].optimizer, a=old["trainer"].model.a)
    step(trainer.optimizer, b=trainer.model.b)
    with pytest.raises(ValueError, match="not this one"):
        as_objects(old, new, shared_folder)
    assert (new["step"], new["array"].tolist(), new["random"].state_dict()["seed"], trainer.seen) == (2, [2, 2], 2, {})
    assert new["lazy"].weight.tolist() == untouched.tolist()
    assert step(trainer.optimizer, a=trainer.model.a, b=trainer.model.b) == {"a": -1, "b": -250}


def test_a_copy_of_a_state_is_plain_and_reaches_no_owner(shared_folder):
    old, new = (optim.WarmupSchedule(sgd(Named("a").parameters()), 4) for _ in range(2))
    old.step()
    as_objects(old, state := copy.deepcopy(new.state_dict()), shared_folder)
    assert (json.loads(json.dumps(state))["step"], new.state_dict()["step"]) == (1, 0)


@pytest.mark.parametrize("name", "ab")
def test_one_of_two_tied_names_is_enough(shared_folder, name):
    model, path = Named("a"), shared_folder / "model.safetensors"
    model.b = model.a
    on_rank_0(lambda: save_file({name: np.float32([1, 2])}, path))
    sw.load_state_dict(model.state_dict(), path)
    assert model.a.tolist() == [1, 2]
    assert model.load_state_dict({name: np.float32([3, 4])}) == ([], []) and model.b.tolist() == [3, 4]
    with pytest.raises(KeyError, match="lacks"):
        sw.load_state_dict(Named("ab"), path)


class Centred(nn.Module):
    def __init__(self, scale):
        self.layer = nn.Linear(2, 2)
        self.register_buffer("mean", sw.zeros(2))
        self.register_buffer("count", sw.tensor(0))
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("unset", None)

    def forward(self, x):
        self.mean, self.count = self.mean + self.layer(x).mean(0), self.count + 1
        return (x - self.mean) * self.scale


def test_buffers_are_placed_converted_and_saved(shared_folder):
    x, scale = np.arange(10.0).reshape(5, 2), sw.ones(2)
    old, new = (sw.shard_layer(Centred(scale), line(), {"mean": [Shard(0)]}).to("float64") for _ in range(2))
    assert (scale.is_dist(), scale.dtype) == (False, np.float32)
    assert [(name, buffer.dtype.name, buffer.process_mesh) for name, buffer in old.named_buffers()] == [
        ("mean", "float64", line()),
        ("count", "int64", line()),
        ("scale", "float64", line()),
    ]
    assert old.mean.placements == [Shard(0)] and len([*old.parameters()]) == 2
    for model in (old, new, new):
        model(sw.shard_tensor(x, line(), [Shard(0)]))
    assert [*old.state_dict()] == ["layer.weight", "layer.bias", "mean", "count"]
    as_objects(old, new, shared_folder)
    assert new.count.item() == 1
    assert_close(new.mean, x.mean(0) @ old.layer.weight.numpy() + old.layer.bias.numpy())


def test_a_buffer_that_only_one_stage_s_ranks_update_is_saved(shared_folder):
    front, back = line()[: max(WORLD - 1, 1)], line()[-1:]

    def pipeline():
        stages = [sw.shard_layer(Centred(sw.ones(2)), mesh) for mesh in (front, back)]
        return sw.Pipeline(stages, nn.functional.mse_loss, 1)

    old, new, x = pipeline(), sw.shard_layer(pipeline(), line(), {"*": [sw.Replicate()]}), np.eye(5, 2, dtype="f4")
    old.step(sw.shard_tensor(x, front, [Shard(0)]), x)
    as_objects(old, new, shared_folder)
    first = new.stages[0]
    assert_close(first.mean, x.mean(0) @ first.layer.weight.numpy() + first.layer.bias.numpy(), 1e-6)
