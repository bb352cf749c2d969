"""What `ops.py` times: for each public op, a call of ours, PyTorch's call for the same result, and their operands."""

import functools
from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as TF

import shardwise as sw
from shardwise.nn import functional as F

ROWS, WIDTH = 512, 1024

NO_PEER = {
    "it only places or exchanges shards, which compare.py times": (
        "reshard reshard_to to_local from_local dtensor_from_local global_gather global_scatter"
    ),
    "a step of expert routing, which compare.py times as a whole": (
        "assign_pos number_count limit_by_capacity prune_gate_by_capacity random_routing "
        "grouped_linear grouped_outer_sum grouped_sum"
    ),
    "PyTorch has no deep gradient compression": "dgc_ dgc_momentum_ dgc_clip_by_norm",
    "it is adam_ on each tensor of a list": "merged_adam_",
}


class Case(NamedTuple):
    name: str  # the op's, and after a space what tells its cases apart
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    operands: tuple[np.ndarray, ...]  # those of float64 take the dtype that is timed, and get gradients
    backward: bool
    is_random: bool


CASES: list[Case] = []


def case(name: str, ours: Any, theirs: Any, *operands: np.ndarray, backward: bool = True, random: bool = False) -> None:
    """Without `theirs`, one function serves both libraries."""
    CASES.append(Case(name, ours, theirs or ours, operands, backward, random))


def namesakes(names: str, *operands: np.ndarray, backward: bool = True, **options: Any) -> None:
    """Each is `ours`, or `ours:theirs` where PyTorch has another name for it."""
    for pair in names.split():
        name, _, other = pair.partition(":")
        ours = getattr(F, name, None) or getattr(sw, name)
        theirs = getattr(TF, other or name, None) or getattr(torch, other or name)
        label = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
        renamed = {"dim" if key == "axis" else key: value for key, value in options.items()}
        case(
            label,
            functools.partial(ours, **options),
            functools.partial(theirs, **renamed),
            *operands,
            backward=backward,
        )


def view(name: str, ours: Any, theirs: Any, *operands: np.ndarray) -> None:
    """A view does no work until it is read, so it is timed with a product that reads it."""

    def read(function: Any) -> Any:
        return lambda *xs: [part * 2 for part in r] if isinstance(r := function(*xs), list | tuple) else r * 2

    case(name, read(ours), read(theirs or ours), *operands)


def stepping(optimizer: Any, **options: Any) -> Any:
    """One step of an optimizer, which is made at the first call."""
    made = {}

    def step(weight: Any, grad: Any) -> Any:
        if id(weight) not in made:
            parameter = (torch if isinstance(weight, torch.Tensor) else sw).nn.Parameter(weight)
            made[id(weight)] = weight, parameter, optimizer([parameter], lr=0.1, **options)
        _, parameter, stepper = made[id(weight)]
        parameter.grad = grad
        stepper.step()
        return parameter

    return step


def rotated(x: torch.Tensor) -> torch.Tensor:
    """As transformers does it, from tables that are made once."""
    (cos, sin), (first, second) = rotation(*x.shape[-2:], x.dtype), x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@functools.cache
def rotation(length: int, width: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    angles = torch.outer(torch.arange(length).double(), 1e4 ** -(torch.arange(0, width, 2).double() / width))
    return angles.cos().repeat(1, 2).to(dtype), angles.sin().repeat(1, 2).to(dtype)


def unscaled(x: torch.Tensor) -> torch.Tensor:
    torch._amp_foreach_non_finite_check_and_unscale_([x], torch.zeros(1), torch.ones(1))
    return x


_draws = np.random.default_rng(0)
X, Y = _draws.standard_normal((2, ROWS, WIDTH))
UNIT, SHARE = _draws.uniform(0.05, 0.95, (2, ROWS, WIDTH))
POSITIVE, ROW, BIAS, CUBE = UNIT + 0.5, X[0], Y[0], X.reshape(8, -1, WIDTH)
MASK, FLAGS = X > 0, Y > 0
INTEGERS = _draws.integers(0, WIDTH, (ROWS, WIDTH))
LABELS, PICKS, IDS = INTEGERS[:, 0].copy(), INTEGERS[:, :256].copy(), INTEGERS[0, :ROWS] % ROWS
TABLE, WEIGHT = _draws.standard_normal((4096, WIDTH)), _draws.standard_normal((WIDTH, 256)) / 32
Q, K, V = _draws.standard_normal((3, 1, 8, 256, 64))

namesakes("add subtract multiply maximum minimum logaddexp arctan2", X, Y)
namesakes("divide", X, POSITIVE)
namesakes("remainder", X, POSITIVE)
namesakes("floor_divide", X, POSITIVE, backward=False)
namesakes("power:pow", POSITIVE, Y)
case("add row", lambda x, y: x + y, None, X, ROW)
case("multiply column", lambda x, y: x * y, None, X, Y[:, :1].copy())
case("multiply number", lambda x: x * 0.3, None, X)
case("power 2", lambda x: x**2, None, X)
case("power 1.5", lambda x: x**1.5, None, POSITIVE)
case("scale", lambda x: sw.ops.scale(x, 0.5, 1.0), lambda x: x * 0.5 + 1, X)
namesakes("negative abs square nan_to_num exp expm1 sin cos arctan sinh cosh erf", X)
namesakes("sign floor ceil trunc round", X, backward=False)
namesakes("sqrt rsqrt log log1p log2 log10 tan arcsin arccos", UNIT)
case("clip", lambda x: x.clip(-0.5, 0.5), None, X)
case("where", sw.where, torch.where, MASK, X, Y)
case("where number", lambda m, x: sw.where(m, x, 0.0), lambda m, x: torch.where(m, x, 0.0), MASK, X)
for _name in ("float32", "bfloat16", "float16"):
    case(f"astype {_name}", methodcaller("astype", _name), methodcaller("to", getattr(torch, _name)), X)
case("full_like", lambda x: sw.full_like(x, 2.0), lambda x: torch.full_like(x, 2.0), X, backward=False)

namesakes("equal:eq not_equal less less_equal greater greater_equal isclose", X, Y, backward=False)
namesakes("isnan isinf isfinite", X, backward=False)
namesakes("logical_and logical_or logical_xor", MASK, FLAGS)
namesakes("logical_not any all nonzero:where", MASK)
namesakes("bitwise_and bitwise_or bitwise_xor", INTEGERS, INTEGERS[::-1].copy())
namesakes("invert:bitwise_not", INTEGERS)

namesakes("sum mean max:amax min:amin norm", X)
for _axis in (0, -1):
    namesakes("sum mean max:amax logsumexp cumsum softmax", X, axis=_axis)
    namesakes("argmax", X, backward=False, axis=_axis)
namesakes("argmin count_nonzero", X, backward=False, axis=-1)
namesakes("prod", np.sign(X) * np.where(X > 3, 2.0, 1.0), axis=-1)  # which is exact in 16 bits too
case("var", lambda x: sw.var(x, -1), lambda x: x.var(-1, correction=0), X)
case("std", lambda x: sw.std(x, -1), lambda x: x.std(-1, correction=0), X)
# PyTorch takes the lower of two middle values, and shares the gradient of ties in its own way.
case("median", sw.median, torch.median, X.ravel()[1:], backward=False)
case("median rows", lambda x: sw.median(x, -1), lambda x: x.median(-1)[0], X[:128, 1:].copy(), backward=False)
case("sort", sw.sort, lambda x: x.sort(stable=True)[0], X[:64])
case("argsort", sw.argsort, lambda x: x.argsort(stable=True), X[:64], backward=False)
case("topk", lambda x: sw.topk(x, 8)[0], lambda x: x.topk(8)[0], X, backward=False)

view("reshape", lambda x: x.reshape(-1, 64), None, X)
view("transpose", lambda x: x.T, None, X)
view("swapaxes", lambda x: x.swapaxes(0, 1), None, CUBE)
view("moveaxis", lambda x: sw.moveaxis(x, 0, 1), lambda x: x.moveaxis(0, 1), CUBE)
view("expand_dims", lambda x: sw.expand_dims(x, 1), lambda x: x.unsqueeze(1), X)
view("squeeze", lambda x: x.squeeze(0), None, X[None])
view("broadcast_to", lambda x: sw.broadcast_to(x, X.shape), lambda x: x.broadcast_to(X.shape), ROW)
view("broadcast_tensors", lambda *xs: sw.broadcast_tensors(list(xs)), torch.broadcast_tensors, X, ROW)
view("split", lambda x: sw.split(x, 2, 1), lambda x: x.chunk(2, 1), X)
view("unbind", sw.unbind, torch.unbind, CUBE)
view("flip", lambda x: sw.flip(x, 0), lambda x: x.flip(0), X)
view("getitem slice", lambda x: x[:, 256:768], None, X)
case("concat", lambda *xs: sw.concat(list(xs), 1), lambda *xs: torch.cat(xs, 1), X, Y)
case("stack", lambda *xs: sw.stack(list(xs)), lambda *xs: torch.stack(xs), X, Y)
case("pad", lambda x: sw.pad(x, 2), lambda x: TF.pad(x, (2, 2, 2, 2)), X)
case("roll", lambda x: sw.roll(x, 3, 1), lambda x: x.roll(3, 1), X)
case("repeat", lambda x: sw.repeat(x, 2, 0), lambda x: x.repeat_interleave(2, 0), X)
case("tile", lambda x: sw.tile(x, (2, 1)), lambda x: x.tile(2, 1), X)
namesakes("tril triu", X)

case("getitem rows", lambda x, ids: x[ids], None, X, IDS)
case("getitem mask", lambda x, mask: x[mask], None, X, MASK)
case("take", lambda x, ids: sw.take(x, ids, 1), lambda x, ids: x.index_select(1, ids), X, IDS)
case("take_along_axis", sw.take_along_axis, lambda x, picks: x.gather(1, picks), X, PICKS)
case("index_add", sw.index_add, lambda x, ids, y: x.index_add(0, ids, y), X, IDS, Y)
case("scatter_add", sw.scatter_add, lambda x, picks, y: x.scatter_add(1, picks, y), X, PICKS, Y[:, :256].copy())
namesakes("bincount", INTEGERS.ravel())
case("one_hot", lambda x: F.one_hot(x, WIDTH), lambda x: TF.one_hot(x, WIDTH).float(), LABELS)
namesakes("embedding", LABELS, TABLE)

namesakes("matmul", X, WEIGHT)
case("matmul one row", lambda x, table: x @ table.T, None, X[:1], TABLE)
case("linear", F.linear, lambda x, weight, bias: torch.addmm(bias, x, weight), X, WEIGHT, BIAS[:256])
case("einsum", *(functools.partial(library.einsum, "bhqd,bhkd->bhqk") for library in (sw, torch)), Q, K)
namesakes("outer", ROW[:ROWS], BIAS)
namesakes("scaled_dot_product_attention", Q, K, V, is_causal=True)
case("rotary_embedding", F.rotary_embedding, rotated, X.reshape(4, 8, 256, 64))

namesakes("relu leaky_relu elu softplus logsigmoid sigmoid tanh silu gelu", X)
namesakes("gelu", X, approximate="tanh")
namesakes("log_softmax normalize", X, axis=-1)
namesakes("cosine_similarity", X, Y, axis=-1)
case("swiglu", F.swiglu, lambda gate, up: TF.silu(gate) * up, X, Y)
case("layer_norm", F.layer_norm, lambda x, *vectors: TF.layer_norm(x, [WIDTH], *vectors), X, ROW, BIAS)
case("rms_norm", F.rms_norm, lambda x, weight: TF.rms_norm(x, [WIDTH], weight, 1e-6), X, ROW)

namesakes("cross_entropy nll_loss", X, LABELS)
namesakes("cross_entropy", X, LABELS, label_smoothing=0.1)
namesakes("mse_loss l1_loss huber_loss", X, Y)
namesakes("binary_cross_entropy", UNIT, SHARE)
namesakes("binary_cross_entropy_with_logits", X, SHARE)
namesakes("kl_div", -UNIT / 100, SHARE, reduction="batchmean")
case(
    "linear_cross_entropy",
    F.linear_cross_entropy,
    lambda x, weight, labels: TF.cross_entropy(x @ weight, labels),
    *(X[:, :256].copy(), WEIGHT.T.copy(), LABELS),
)

case("dropout", F.dropout, TF.dropout, POSITIVE, random=True)
case("rand", sw.rand_like, torch.rand_like, X, backward=False, random=True)
case("randn", sw.randn_like, torch.randn_like, X, backward=False, random=True)
case("randint", lambda: sw.randint(0, 9, X.shape), lambda: torch.randint(0, 9, X.shape), random=True)

for _name, _class, _options, _fused in [
    ("sgd_", "SGD", {}, {"fused": False}),
    ("momentum_", "SGD", {"momentum": 0.9}, {"fused": False}),
    ("adam_", "Adam", {}, {"fused": True}),
    ("adamw_", "AdamW", {"weight_decay": 0.1}, {"fused": True}),
    ("adagrad_", "Adagrad", {}, {"fused": True}),
    ("adamax_", "Adamax", {}, {}),
]:
    _steps = (
        stepping(getattr(sw.optim, _class), **_options),
        stepping(getattr(torch.optim, _class), **_options | _fused),
    )
    case(_name, *_steps, X, POSITIVE, backward=False)
case(
    "clip_by_norm",
    lambda x: sw.ops.clip_by_norm(x, 100.0),
    lambda x: x * (100 / x.norm().clamp(min=100)),
    X,
    backward=False,
)
case("check_finite_and_unscale_", lambda x: sw.ops.check_finite_and_unscale_([x], 1.0)[0], unscaled, X, backward=False)
