"""Random programs of ops, on random meshes and placements, against the same programs in one process."""

import itertools

import numpy as np
import pytest
from support.helpers import WORLD, all_placements, assert_close, randomly_placed, slow

import shardwise as sw
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks


def axis_of(x, rng):
    return int(rng.integers(-x.ndim, x.ndim))


def indices_into(length, rng, *shape):
    return rng.integers(-length, length, shape)


def reshaped(x, rng, new):
    divisors = [n for n in range(1, x.size + 1) if x.size % n == 0]
    first = int(rng.choice(divisors))
    second = int(rng.choice([n for n in divisors if x.size // first % n == 0]))
    return x.reshape([(-1,), (first, -1), (first, second, -1)][rng.integers(3)])


def sliced(x, rng, new):
    starts = [int(rng.integers(length)) for length in x.shape]
    return x[tuple(slice(start, None, int(rng.choice([1, 1, 2, -1]))) for start in starts)]


def masked(x, rng, new):
    mask = rng.random(x.shape[: rng.integers(1, x.ndim + 1)]) < 0.6
    mask.flat[0] = True
    return x[new(mask)]


def along_axis(x, rng, new):
    axis, shape = axis_of(x, rng), list(x.shape)
    shape[axis] = 3
    indices = new(indices_into(x.shape[axis], rng, *shape))
    return sw.scatter_add(x, indices, sw.take_along_axis(x, indices, axis) * new(tuple(shape)), axis)


def joined(x, rng, new):
    axis, shape = axis_of(x, rng), list(x.shape)
    shape[axis] = int(rng.integers(4))
    parts = sw.split(sw.concat([new(tuple(shape)), x], axis), [int(rng.integers(x.shape[axis]))], axis)
    return parts[1] + parts[0].sum()


def attended(x, rng, new):
    q, keys = sw.stack([x, -x], 0).reshape(2, -1, x.shape[-1]), int(rng.integers(1, 5))
    k, v = new((1, keys, x.shape[-1])), new((1, keys, 2))
    mask = new(rng.random((q.shape[1], keys)) < 0.7) if rng.random() < 0.5 else None
    return F.rotary_embedding(F.scaled_dot_product_attention(q, k, v, rng.random() < 0.5, attn_mask=mask))


def classified(x, rng, new):
    labels = np.where(rng.random(x.shape[:-1]) < 0.2, -100, rng.integers(x.shape[-1], size=x.shape[:-1]))
    return x * F.cross_entropy(x, new(labels), reduction="none", label_smoothing=rng.choice([0, 0.1]))[..., None]


def reducing(function):
    return lambda x, rng, new: function(x, axis_of(x, rng), bool(x.ndim == 1 or rng.integers(2)))


def along(function):
    return lambda x, rng, new: function(x, axis_of(x, rng))


def pairing(function):
    return lambda x, rng, new: function(x, new(tuple(rng.choice([n, n, 1]) for n in x.shape[rng.integers(x.ndim) :])))


def alone(function):
    return lambda x, rng, new: function(x)


# Each takes a tensor that has a dimension and an element, and gives one. `new` makes a further operand.
STEPS = [
    *(reshaped, sliced, masked, along_axis, joined, attended, classified),
    *map(alone, (sw.tanh, sw.sin, sw.negative, sw.erf, F.gelu, F.silu, F.softplus, F.dropout, F.rms_norm, sw.flip)),
    *map(pairing, (sw.add, sw.subtract, sw.multiply, sw.logaddexp, lambda x, y: x / (2 + y * y))),
    *map(pairing, (sw.maximum, lambda x, y: sw.where(y > 0, x, y), lambda x, y: sw.clip(x, y, 1.5))),
    *map(reducing, (sw.sum, sw.mean, sw.var, sw.prod, sw.logsumexp)),
    *map(along, (F.softmax, F.log_softmax, sw.cumsum, lambda x, axis: sw.roll(x, 2, axis))),
    *map(along, (lambda x, axis: sw.repeat(x, 2, axis), lambda x, axis: sw.stack(x.unbind(axis)[:3], -1))),
    # Noise keeps entries apart, or rounding would decide their order.
    lambda x, rng, new: (x + new(x.shape)).max(axis_of(x, rng), True),
    lambda x, rng, new: sw.sort(x + new(x.shape), axis_of(x, rng)),
    lambda x, rng, new: sw.multiply(*(x + new(x.shape)).topk(1, axis_of(x, rng))),
    lambda x, rng, new: x * (x + new(x.shape)).argmin(),
    lambda x, rng, new: (x + new(x.shape)).norm(None, axis_of(x, rng), True),
    lambda x, rng, new: x.transpose(rng.permutation(x.ndim).tolist()),
    lambda x, rng, new: x @ new((x.shape[-1], int(rng.integers(1, 6)))),
    lambda x, rng, new: F.linear(x, new((x.shape[-1], 3)), new((3,))),
    lambda x, rng, new: sw.einsum("...i,ij,jk->k...", x, new((x.shape[-1], 2)), new((2, 3))),
    lambda x, rng, new: F.layer_norm(x + new(x.shape), new(x.shape[-1:]), new(x.shape[-1:]), eps=0.1),
    lambda x, rng, new: F.embedding(new(rng.integers(len(x), size=4)), x.reshape(len(x), -1)),
    lambda x, rng, new: x[..., new(indices_into(x.shape[-1], rng, 3))],
    lambda x, rng, new: sw.index_add(x, new(indices_into(len(x), rng, 4)), new((4, *x.shape[1:]))),
    lambda x, rng, new: sw.pad(x, rng.integers(2, size=(x.ndim, 2)), str(rng.choice(["constant", "wrap"]))),
    lambda x, rng, new: sw.tril(sw.broadcast_to(x, (2, *x.shape)), 1),
    lambda x, rng, new: sw.recompute(lambda x, y: F.dropout(x * y).tanh(), x, new(x.shape)),
]


def outcome(seed, place, move):
    """Values, gradients, and for every fourth program a second derivative."""
    rng, leaves = np.random.default_rng(seed), []

    def new(given):
        if isinstance(given, np.ndarray):
            return place(given)
        leaves.append(place(np.asarray(rng.standard_normal(given))).requires_grad_())
        return leaves[-1]

    sw.manual_seed(seed)
    values = [new(tuple(rng.integers(1, 6, rng.integers(1, 4)).tolist()))]
    for step in rng.integers(len(STEPS), size=7):
        usable = [x for x in values if x.ndim <= 4 and x.size <= 200 and np.abs(x.numpy()).max() < 1e3]
        values.append(move(STEPS[step](usable[-1 if rng.random() < 0.7 else rng.integers(len(usable))], rng, new)))
    loss = sum((x * rng.standard_normal(x.shape)).sum() for x in values)
    slopes = sw.grad(loss, leaves, create_graph=seed % 4 == 0)
    if seed % 4 == 0:
        (loss + sum((slope * rng.standard_normal(slope.shape)).sum() for slope in slopes)).backward()
        slopes += tuple(leaf.grad for leaf in leaves if leaf.grad is not None)
    return [*values, *slopes]


def random_mesh(rng):
    shapes = [
        s for ndim in (1, 2, 3) for s in itertools.product(range(1, WORLD + 1), repeat=ndim) if np.prod(s) == WORLD
    ]
    return sw.ProcessMesh(rng.permutation(WORLD).reshape(shapes[rng.integers(len(shapes))]))


@pytest.mark.two_axes
@pytest.mark.parametrize("seed", [*range(12), *slow(*range(12, 120))])
def test_a_random_program(seed):
    rng = np.random.default_rng([seed, WORLD])
    mesh = random_mesh(rng)

    def move(x):
        options = all_placements(mesh, x.ndim)
        return sw.reshard(x, mesh, options[rng.integers(len(options))]) if rng.random() < 0.2 else x

    expected = outcome(seed, sw.tensor, lambda x: x)
    for found, wanted in zip(
        outcome(seed, lambda array: randomly_placed(array, mesh, rng), move), expected, strict=True
    ):
        assert found.dtype == wanted.dtype
        assert_close(found, wanted, 1e-8)
