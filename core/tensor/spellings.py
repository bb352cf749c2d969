"""PyTorch's names and calls, and how each is written here. Only a call that has already failed reads these tables."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

_CASTS = {
    **{"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"},
    **{"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"},
}
_DTYPES = _CASTS | {dtype: dtype for dtype in _CASTS.values()}
_RENAMED = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "true_divide": "divide", "pow": "power"},
    **{"neg": "negative", "absolute": "abs", "clamp": "clip", "amax": "max", "amin": "min", "bitwise_not": "invert"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"},
    **{"mm": "matmul", "bmm": "matmul", "mv": "matmul", "dot": "matmul", "movedim": "moveaxis", "swapdims": "swapaxes"},
    **{"cat": "concat", "tensor_split": "split", "take_along_dim": "take_along_axis", "repeat_interleave": "repeat"},
    **{"as_tensor": "tensor", "from_numpy": "tensor", "empty": "zeros", "empty_like": "zeros_like"},
    **{"inference_mode": "no_grad", "save": "save_state_dict", "load": "load_state_dict"},
}
# Functions of ours that are methods too in PyTorch.
_FUNCTIONS = (
    "add subtract multiply divide floor_divide remainder negative sign floor ceil trunc maximum minimum expm1 log1p "
    "log2 log10 logaddexp erf tan arcsin arccos arctan arctan2 sinh cosh isinf isclose allclose nan_to_num where "
    "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor matmul outer median "
    "count_nonzero sort bincount moveaxis broadcast_to flip roll tile tril triu"
)
_IN_PLACE = {
    **{"copy_": "y", "zero_": "0", "fill_": "value", "add_": "x + y", "sub_": "x - y", "mul_": "x * y"},
    **{"div_": "x / y", "clamp_": "x.clip(min, max)", "masked_fill_": "sw.where(mask, value, x)"},
    **{"normal_": "mean + std * sw.randn_like(x)", "uniform_": "low + (high - low) * sw.rand_like(x)"},
    **{"addcmul_": "x + value * y * z", "addcdiv_": "x + value * y / z", "lerp_": "x + weight * (y - x)"},
    **{"index_add_": "sw.index_add(x, indices, values, axis)"},
    **{"scatter_add_": "sw.scatter_add(x, indices, values, axis)"},
}

NAMES = {
    **{name: f"sw.{name}" for name in _FUNCTIONS.split()},
    **{name: f"sw.{ours}" for name, ours in _RENAMED.items()},
    **{name: f"F.{name}" for name in ("relu", "softmax", "log_softmax", "layer_norm", "dropout")},
    **{name: f'x.astype("{dtype}")' for name, dtype in _CASTS.items()},
    **{name: f"x.assign({value})" for name, value in _IN_PLACE.items()},
    "data": "x.assign(value) to overwrite x, or x.detach() to read it",
    "view": "x.reshape(*shape)",
    "view_as": "x.reshape(y.shape)",
    "reshape_as": "x.reshape(y.shape)",
    "unflatten": "x.reshape(*shape)",
    "flatten": "x.flatten(), or x.reshape(*shape) for some of the dimensions",
    "ravel": "x.flatten()",
    "unsqueeze": "sw.expand_dims(x, axis), or x[:, None]",
    "permute": "x.transpose(*axes)",
    "t": "x.T",
    "contiguous": "x alone, since no op depends on the order in memory",
    "expand": "sw.broadcast_to(x, shape)",
    "expand_as": "sw.broadcast_to(x, y.shape)",
    "chunk": "x.split(count, axis)",
    "narrow": "a slice, such as x[:, start : start + length]",
    "select": "an index, such as x[:, i]",
    "index_select": "sw.take(x, indices, axis)",
    "gather": "sw.take_along_axis(x, indices, axis)",
    "scatter": "sw.scatter_add(x, indices, values, axis), or sw.where",
    "scatter_add": "sw.scatter_add(x, indices, values, axis)",
    "index_add": "sw.index_add(x, indices, values, axis)",
    "masked_fill": "sw.where(mask, value, x)",
    "masked_select": "x[mask]",
    "hstack": "sw.concat(tensors, 1)",
    "vstack": "sw.concat(tensors, 0)",
    "pad": "sw.pad(x, pad_width), with a (before, after) for each dimension from the first on",
    "clamp_min": "x.clip(min=value)",
    "clamp_max": "x.clip(max=value)",
    "reciprocal": "1 / x",
    "equal": "(x == y).all()",
    "values": "x.max(axis) or sw.sort(x) alone, which give only the values",
    "indices": "x.argmax(axis), x.argmin(axis) or x.argsort(axis)",
    "dim": "x.ndim",
    "ndimension": "x.ndim",
    "numel": "x.size",
    "nelement": "x.size",
    "element_size": "x.dtype.itemsize",
    "type": "x.astype(dtype)",
    "type_as": "x.astype(y.dtype)",
    "cpu": 'x.to("cpu")',
    "cuda": 'x.to("cuda")',
    "is_cuda": 'x.device == "cuda"',
    "clone": "+x, or x.detach() for a copy without gradients",
    "detach_": "x = x.detach()",
    "retain_grad": "sw.grad(loss, x)",
    "new_zeros": "sw.zeros(shape, dtype=x.dtype, device=x.device)",
    "new_ones": "sw.ones(shape, dtype=x.dtype, device=x.device)",
    "new_full": "sw.full(shape, value, dtype=x.dtype, device=x.device)",
    "new_tensor": "sw.tensor(data, x.dtype, x.device)",
    "is_tensor": "isinstance(x, sw.Tensor)",
    "randperm": "sw.rand(n).argsort()",
    "autograd": "sw.grad(output, inputs)",
    "smooth_l1_loss": "F.huber_loss(x, target, delta=beta) / beta",
    "redistribute": "sw.reshard(x, mesh, placements)",
    "full_tensor": "sw.unshard_dtensor(x)",
    "device_mesh": "x.process_mesh",
}

# For each of PyTorch's keywords, those of ours that may stand for it.
KEYWORDS = {
    **{"dim": "axis", "dims": "axis axes reps", "dim0": "axis1", "dim1": "axis2", "keepdim": "keepdims"},
    **{"unbiased": "ddof", "correction": "ddof", "p": "ord", "diagonal": "k", "shifts": "shift"},
    **{"size": "shape", "end": "stop", "steps": "num", "index": "indices", "src": "values", "source": "values"},
    **{"input": "logits scores ids x", "other": "y", "exponent": "y", "target": "targets"},
    **{"query": "q", "key": "k", "value": "v constant_values"},
}

# PyTorch's forms of the functions that we have too, where they take other arguments.
CALLS = {
    **{name: (f"{name}(2, 3)", f"sw.{name}((2, 3))") for name in ("zeros", "ones", "rand", "randn")},
    **{name: (f"{name}(x, y)", f"sw.{name}imum(x, y)") for name in ("max", "min")},
    **{name: (f"{name}(x, axis, True)", f"sw.{name}(x, axis, descending=True)") for name in ("sort", "argsort")},
    **{name: (f"{name}(x, unbiased=True)", f"x.{name}(ddof=1)") for name in ("var", "std")},
    **{
        name: (f"{name}(x, axis, indices, values)", f"sw.{name}(x, indices, values, axis)")
        for name in ("index_add", "scatter_add")
    },
    "randint": ("randint(high, shape)", "sw.randint(0, high, shape)"),
    "flatten": ("flatten(1)", "x.reshape(len(x), -1)"),
    "transpose": ("transpose(x, 0, 1)", "x.swapaxes(0, 1)"),
    "repeat": ("repeat(2, 1, 1)", "sw.tile(x, (2, 1, 1))"),
    "where": ("where(mask)", "sw.nonzero(mask)"),
    "nonzero": ("nonzero(x, as_tuple=True)", "sw.nonzero(x)"),
    "topk": ("topk(x, k, largest=False)", "sw.topk(-x, k)"),
    "one_hot": ("one_hot(x)", "sw.one_hot(x, num_classes)"),
    "layer_norm": ("layer_norm(x, shape, weight, bias)", "F.layer_norm(x, weight, bias)"),
    "rms_norm": ("rms_norm(x, shape, weight)", "F.rms_norm(x, weight)"),
    "scaled_dot_product_attention": (
        "scaled_dot_product_attention(q, k, v, mask, p)",
        "F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=p)",
    ),
}


def name_hint(name: str) -> str:
    """What to add to the news that there is no `name`; nothing, unless it is PyTorch's."""
    return f"; write {NAMES[name]}" if name in NAMES else ""


def keyword_hint(given: Iterable[str], parameters: Collection[str]) -> str:
    """What to add to the news that a function with these `parameters` was `given` others."""
    hints = []
    for keyword in given:
        ours = [name for name in KEYWORDS.get(keyword, "").split() if name in parameters]
        if ours and keyword not in parameters:
            hints.append(f"; for {keyword}=, write {ours[0]}=")
    return "".join(hints)


def call_hint(function: Callable[..., Any], keywords: Iterable[str]) -> str:
    """What to add to a TypeError from a call of `function`."""
    if hint := keyword_hint(keywords, inspect.signature(function).parameters):
        return hint
    return "; for PyTorch's {}, write {}".format(*CALLS[function.__name__]) if function.__name__ in CALLS else ""


def refuse_attribute(module: str, name: str) -> NoReturn:
    """A module's `__getattr__`."""
    hint = f'; write "{_DTYPES[name]}"' if name in _DTYPES else name_hint(name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}{hint}")
