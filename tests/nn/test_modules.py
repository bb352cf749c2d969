import copy

import numpy as np
import pytest
from support.helpers import assert_close

import shardwise as sw
from shardwise import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Dropout(), nn.Linear(3, 3, bias=False))
        self.layers[-1].weight = self.layers[0].weight
        self.scale = nn.Parameter([2.0])

    def forward(self, x):
        return self.layers(x) * self.scale


def values(model):
    return {name: parameter.tolist() for name, parameter in model.state_dict().items()}


def test_names():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["layers.0.weight", "layers.0.bias", "scale"]
    assert list(model.state_dict()) == ["layers.0.weight", "layers.0.bias", "layers.3.weight", "scale"]
    assert {name: p.shape for name, p in nn.MoE(4, 6, 3).named_parameters()} == {
        "gate.weight": (4, 3),
        "experts.up_weight": (3, 4, 6),
        "experts.up_bias": (3, 6),
        "experts.down_weight": (3, 6, 4),
        "experts.down_bias": (3, 4),
    }


def test_eval_reaches_every_layer():
    model, x = Tied().eval(), np.ones((50, 3), np.float32)
    weight, bias = model.layers[0].weight.numpy(), model.layers[0].bias.numpy()
    assert_close(model(x), 2 * np.maximum(x @ weight + bias, 0) @ weight, 1e-6)
    assert model.train().layers[2].training


def test_initial_values_do_not_depend_on_when_they_are_read():
    first = nn.Sequential(nn.Linear(100, 30), nn.Embedding(4, 3))
    in_order = values(first)
    sw.manual_seed(0)
    second = nn.Sequential(nn.Linear(100, 30), nn.Embedding(4, 3)).to(np.float64)
    sw.manual_seed(5)
    second[1].weight.numpy()
    assert values(second) == in_order
    assert second[0].weight.dtype == np.float64
    assert 0.099 < first[0].weight.abs().max().item() <= 0.1


def test_a_huge_layer_costs_nothing_until_it_is_read():
    layer = sw.shard_layer(nn.Linear(10**6, 10**6), sw.init_mesh(x=-1), {"weight": [sw.Shard(1)]})
    assert "float32[1000000, 1000000] as [Shard(dim=1)]" in repr(layer)


def test_loading_is_all_or_nothing():
    model, other = Tied(), Tied()
    before = values(model)
    for fault in ({"scale": np.ones(2)}, {"extra": np.ones(1)}, {"scale": "a"}):
        with pytest.raises((ValueError, TypeError), match=r"Tied\.load_state_dict"):
            model.load_state_dict(other.state_dict() | fault)
    assert values(model) == before != values(other)
    model.load_state_dict(other.state_dict() | {"scale": np.array([2.0])})
    assert values(model) == values(other)
    assert model.scale.dtype == np.float32


def test_a_deep_copy_is_independent_and_keeps_its_ties():
    model = Tied()
    clone = copy.deepcopy(model)
    assert values(clone) == values(model)
    clone.layers[0].weight.assign(0)
    assert clone.layers[3].weight.abs().sum().item() == 0 < model.layers[3].weight.abs().sum().item()


def test_replacing_a_parameter_cannot_stop_its_training_in_silence():
    layer, mesh = nn.Linear(2, 2), sw.init_mesh(x=-1)
    optimizer = sw.optim.SGD(layer.parameters(), lr=1)
    with pytest.raises(TypeError, match="shard_layer"):
        layer.weight = sw.reshard(layer.weight, mesh, [sw.Shard(0)])
    layer.weight = sw.shard_tensor(layer.weight, mesh, [sw.Shard(0)])
    layer(sw.ones(2)).sum().backward()
    with pytest.raises(ValueError, match="replaced in the model"):
        optimizer.step()


def test_a_shard_function_may_change_the_dtype_and_keep_the_parameter():
    def as_doubles(name, layer, mesh):
        layer.weight = sw.shard_tensor(layer.weight, mesh, dtype=np.float64)

    layer = nn.Linear(2, 2, bias=False)
    weight, optimizer = layer.weight, sw.optim.SGD(layer.parameters(), lr=1)
    sw.shard_layer(layer, sw.init_mesh(x=-1), as_doubles)
    optimizer.step()
    assert layer.weight is weight and weight.dtype == np.float64


def test_a_parameter_may_carry_the_users_attributes():
    weight = nn.Parameter(sw.ones(3))
    weight.source = "a checkpoint"
    (weight * weight).sum().backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_module_list_holds_only_modules():
    layers = nn.ModuleList([nn.ReLU()])
    with pytest.raises(TypeError, match="holds only Modules, got list"):
        layers[0] = [nn.Linear(1, 1)]


def test_walking_the_tree():
    model, visited = Tied(), []
    model.again = model.layers
    assert dict(model.named_children()) == {"layers": model.layers} and [*model.layers.children()] == [*model.layers]
    assert model.apply(visited.append) is model and visited == [*model.layers, model.layers, model]
    assert model.get_submodule("again.3") is model.layers[3] and model.get_submodule("") is model
    with pytest.raises(AttributeError, match=r"Sequential has no module '4'; it has \['0'"):
        model.get_submodule("layers.4")


def test_freezing():
    model = Tied()
    model.ids = nn.Parameter([1], requires_grad=False)
    assert not any(p.requires_grad for p in model.requires_grad_(False).parameters())
    model.layers.requires_grad_()
    model(sw.ones(3)).sum().backward()
    assert [p.grad is not None for p in model.requires_grad_().parameters()] == [True, True, False, False]


def test_a_module_dict():
    first, second = nn.Linear(1, 1, bias=False), nn.ReLU()
    layers = nn.ModuleDict({"z": first})
    layers.update([("a", second)])
    assert [*layers.items()] == [("z", first), ("a", second)] and layers.z is layers["z"] and len(layers) == 2
    assert [*nn.ModuleDict(layers).state_dict()] == ["z.weight"]
    del layers["z"]
    assert "z" not in layers and [*layers] == ["a"] and layers.pop("a") is second and not [*layers.children()]
    for name, module, message in [("keys", first, "already"), ("a.b", first, "without dots"), ("a", 1, "only Modules")]:
        with pytest.raises((TypeError, ValueError), match=message):
            layers[name] = module


def test_loading_part_of_a_state():
    layer = nn.Linear(1, 2)
    weight = layer.weight.tolist()
    keys = layer.load_state_dict({"bias": np.ones(2), "extra": 0}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["weight"], ["extra"])
    assert values(layer) == {"weight": weight, "bias": [1, 1]}
    with pytest.raises(ValueError, match="shape"):
        layer.load_state_dict({"bias": np.ones(3)}, strict=False)


@pytest.mark.parametrize("dtype", ["bfloat16", np.float64])
@pytest.mark.parametrize(
    ("kind", "sizes"), [(nn.Linear, (3, 2)), (nn.Embedding, (3, 2)), (nn.LayerNorm, (3,)), (nn.RMSNorm, (3,))]
)
def test_a_layer_takes_a_dtype(kind, sizes, dtype):
    layer = kind(*sizes, dtype=dtype)
    sw.manual_seed(0)
    assert all(p.dtype == dtype and p._initializer is not None for p in layer.parameters())
    assert values(layer) == values(kind(*sizes).to(dtype))
    with pytest.raises(TypeError, match="float dtype"):
        kind(*sizes, dtype="int32")


def test_a_buffer_stays_one_until_it_is_deleted_or_made_a_parameter():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_buffer("total", None)
    layer.total = sw.ones(1)
    twin = copy.copy(layer)
    assert values(layer)["total"] == values(copy.deepcopy(layer))["total"] == [1]
    with pytest.raises(TypeError, match="is a buffer"):
        layer.total = np.ones(1)
    for name, tensor, message in [("weight", None, "already"), ("a.b", None, "dots"), ("a", [1], "plain tensor")]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer.register_buffer(name, tensor)
    layer.total = nn.Parameter([1.0])
    assert [*layer.buffers()] == [] and [*dict(twin.named_buffers())] == ["total"]
    del twin.total
    assert [*twin.state_dict()] == ["weight"]


class TorchTensor:
    __module__ = "torch"

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize("width", [2, 3])
def test_a_pytorch_linear_s_weight_must_be_transposed(width):
    model, theirs = nn.Sequential(nn.Linear(2, width, bias=False)), np.arange(2.0 * width).reshape(width, 2)
    with pytest.raises(ValueError, match=r"0\.weight is a PyTorch tensor.*pass its \.T"):
        model.load_state_dict({"0.weight": TorchTensor(theirs)})
    model.load_state_dict({"0.weight": TorchTensor(theirs.T)})
    assert model(sw.tensor([1.0, 10.0])).tolist() == (theirs @ [1, 10]).tolist()


def test_a_pytorch_name_gets_ours():
    class Faulty(nn.Module):
        width = property(lambda self: self.absent)

    for read, message in [
        (lambda: nn.Linear(1, 1).half(), r'Linear has no half; use to\("float16"\)'),
        (lambda: nn.CrossEntropyLoss(), r"functional\.cross_entropy"),
        (lambda: Faulty().width, "has no attribute 'absent'"),
    ]:
        with pytest.raises(AttributeError, match=message):
            read()


def test_attributes_may_have_the_names_of_newer_methods():
    model = nn.Sequential(nn.Linear(2, 2))
    model.buffers = model.children = []
    sw.shard_layer(model.to("float64"), sw.init_mesh(x=-1)).apply(nn.Module.eval)
    assert list(model.state_dict()) == ["0.weight", "0.bias"] and not model[0].training


def test_pytorch_habits_that_would_pass_in_silence():
    with pytest.raises(TypeError, match="assign"):
        nn.Linear(2, 2).weight = np.zeros((2, 2), np.float32)
    with pytest.raises(TypeError, match="padding_idx"):
        nn.Embedding(10, 4, 0)
