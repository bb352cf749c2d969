"""An op for each argument form, written as an outside plugin would write it. None is registered."""

from typing import NamedTuple

import numpy as np

import shardwise as sw
from shardwise import Factors, Meta, Tensor
from shardwise.core import piece_of, tiling_of
from shardwise.dist import Piece, all_gather, get_rank, group_along
from shardwise.kernels import compiled

M, V = (5, 3), (3,)


@sw.op(spmd=Factors("... c, c -> ... c", whole="c"), samples=[(M, V), (M,), {"x": M, "eps": 1}])
def rms_norm(x: Meta, weight: Meta | None = None, eps: float = 1e-6) -> Meta:
    return x


@rms_norm.kernel("cpu", dtypes=sw.FLOATS)
@compiled
def _(x, weight, eps, out):
    for row in np.ndindex(x.shape[:-1]):
        out[row] = x[row] / np.sqrt(np.mean(x[row] ** 2) + eps)
        if weight is not None:
            out[row] *= weight


@rms_norm.grad
def _(grad, x, weight, eps):
    scale = ((x * x).mean(-1, keepdims=True) + eps) ** -0.5
    inner = grad if weight is None else grad * weight
    return scale * (inner - x * scale**2 * (inner * x).mean(-1, keepdims=True)), grad * x * scale


class Mixed(NamedTuple):
    total: Meta
    scaled: list[Meta]
    last: Meta | None


@sw.op(
    spmd=Factors("n c, n c -> c, n c, n c", summed="n"),
    samples=[([M, M], [M, M]), ([M],), {"xs": [M, M, M], "factor": 3, "with_last": False}],
)
def lists(xs: list[Meta], shifts: list[Meta] | None = None, *, factor: float = 2.0, with_last: bool = True) -> Mixed:
    """A list and an optional list in; a list output that is not first, and an optional one, out."""
    return Mixed(Meta(xs[0].shape[1:], xs[0].dtype), xs, xs[-1] if with_last else None)


@lists.kernel("cpu", dtypes=sw.FLOATS)
def _(xs, shifts, factor, with_last, total, scaled, last):
    total[...] = sum(x.sum(0) for x in xs)
    for position, (x, out) in enumerate(zip(xs, scaled, strict=True)):
        out[...] = factor * x + (shifts[position] if shifts else 0)
    if with_last:
        last[...] = xs[-1] ** 2


@lists.grad
def _(grad, xs, factor):
    xs_grad = [grad.total + factor * part for part in grad.scaled]
    if grad.last is not None:
        xs_grad[-1] += 2 * xs[-1] * grad.last
    return xs_grad, grad.scaled


@sw.op(spmd=Factors("..., ..., ... ->"), updates="x shadow", samples=[(M, M, M), (M, M)])
def multiply_(x: Meta, y: Meta, shadow: Meta | None = None) -> None:
    """In place, and optionally in place: `shadow += x`, and then `x *= y`."""


@multiply_.kernel("cpu", dtypes=sw.FLOATS)
def _(x, y, shadow):
    if shadow is not None:
        shadow += x
    x *= y


@multiply_.grad
def _(grad, x, y):
    through_shadow = 0 if grad.shadow_out is None else grad.shadow_out
    return grad.x_out * y + through_shadow, grad.x_out * x, grad.shadow_out


class Largest(NamedTuple):
    largest: Meta


@sw.op(
    spmd=Factors("..., ..., * -> _", each="...", summed="...", combine="max"),
    updates="xs copies",
    constant="scale",
    samples=[([M, (4,), ()], [M, (4,), ()], 0.5), ([M, (2, 1)], None, 2.0)],
)
def unscale_(xs: list[Meta], copies: list[Meta] | None, scale: Meta) -> Largest:
    """In-place lists whose entries differ in shape, plus a new output."""
    return Largest(Meta((1,), xs[0].dtype))


@unscale_.kernel("cpu", dtypes=sw.FLOATS)
def _(xs, copies, scale, largest):
    for position, x in enumerate(xs):
        x /= scale
        if copies:
            copies[position][...] = x
    largest[0] = max(x.max(initial=-np.inf) for x in xs)


@unscale_.grad
def _(grad_xs_out, grad_copies_out, scale):
    extra = grad_copies_out or [0] * len(grad_xs_out)
    return [(own + copied) / scale for own, copied in zip(grad_xs_out, extra, strict=True)], None


@sw.op(spmd=Factors("c, n c ->", summed="n", added="total"), updates="total", samples=[(V, M)])
def accumulate_(total: Meta, x: Meta) -> None:
    """The updated operand is itself a sum over a factor that may be split."""


accumulate_.kernel("cpu", dtypes=sw.FLOATS)(lambda total, x: np.add(total, x.sum(0), total))


@sw.op(updates="x", samples=[(M, (3, 5))])
def no_rule_(x: Meta, y: Meta) -> None: ...


no_rule_.kernel("cpu")(lambda x, y: np.add(x, y.T[::-1], x))


@sw.op(spmd=Factors("n c -> n c", whole="c"), samples=[((7, 2),)])
def positive_rows(x: Meta) -> Meta:
    """A shape that depends on data, and stays split: each rank keeps its own matches."""
    return Meta((None, x.shape[1]), x.dtype)


positive_rows.kernel("cpu", returns=True)(lambda x: x[x[:, 0] > 0])


@sw.op(spmd=Factors("n -> _", whole="n"), samples=[(np.array([3, 1, 3, 0, 1]),)])
def unique(x: Meta) -> Meta:
    return Meta((None,), x.dtype)


unique.kernel("cpu", returns=True)(lambda x: np.unique(x))


@sw.op(spmd=Factors("*, ..., ... ->"), updates="param", dtype_of="param", samples=[(np.array([2]), M, M)])
def descend_(steps: Meta, param: Meta, grad: Meta) -> None:
    """Kernels by the dtype of an argument that is not first, and by the kind of another."""


@descend_.kernel("cpu", dtypes=sw.FLOATS)
def _(steps, param, grad):
    param -= steps * grad


@descend_.kernel("cpu", dtypes=[np.int64])
def _(steps, param, grad):
    param -= steps * np.sign(grad).astype(np.int64)


@descend_.kernel("cpu", dtypes=sw.FLOATS, sparse="grad")
@compiled
def _(steps, param, grad):
    for position in range(len(grad.rows)):
        param[grad.rows[position]] -= steps[0] * grad.value[position]


@sw.op(spmd=Factors("m k, k n -> m n", summed="k", linear="x | y"), constant="x", samples=[(M, (3, 2))])
def product(x: Meta, y: Meta) -> Meta:
    return Meta((x.shape[0], y.shape[1]), y.dtype)


product.kernel("cpu", dtypes=sw.FLOATS)(lambda x, y, out: np.matmul(x, y, out))
product.grad(lambda grad, x: dense(x).T @ grad)


@product.kernel("cpu", dtypes=sw.FLOATS, sparse="x")
def _(x, y, out):
    out.fill(0)
    np.add.at(out, x.rows, x.value @ y)


def dense(x):
    return product(x, np.eye(x.shape[1], dtype=x.dtype)) if isinstance(x, sw.SelectedRows) else x


@sw.collective(samples=[((7,),), ((7,), True)])
def running_sum(x: Tensor, backwards: bool = False) -> Piece:
    """Each rank needs only the totals of the ranks before it, which no rule can say."""
    piece = piece_of(x, tiling_of(x).with_partial(()))
    if piece.array is None:
        return piece
    layout, order = piece.tiling.layout, slice(None, None, -1 if backwards else 1)
    group = group_along(layout.mesh, layout.splits[0], get_rank())[order]
    totals = all_gather(piece.array.sum(keepdims=True), [1] * len(group), group, piece)
    return piece._replace(array=(piece.array[order].cumsum() + totals[: group.index(get_rank())].sum())[order])


running_sum.grad(lambda grad, backwards: running_sum(grad, not backwards))

OPS = [
    rms_norm,
    lists,
    multiply_,
    unscale_,
    accumulate_,
    no_rule_,
    positive_rows,
    unique,
    descend_,
    product,
    running_sum,
]
