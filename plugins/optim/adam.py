"""Adam and its relatives. With `multi_precision` each updates `master_param`, and rounds that into `param`."""

import math
from typing import Any

import numpy as np

from shardwise.core import Factors, Meta, op
from shardwise.kernels import Array
from shardwise.kernels.math import updates
from shardwise.kernels.ops import optim
from shardwise.plugins.optim.operands import POSITIVE, SHAPE, STORED, check_update, dense_and_sparse

_RULE = Factors("..., ..., *, ..., ..., ..., *, *, ..., * ->")
_UPDATED = "param moment1 moment2 moment2_max beta1_pow beta2_pow master_param"
_NUMBERS = "learning_rate beta1_pow beta2_pow"

_PLAIN: dict[str, Any] = {"param": SHAPE, "grad": SHAPE, "learning_rate": 0.1, "moment1": SHAPE, "moment2": POSITIVE}
_PLAIN |= {"beta1_pow": np.array([0.81]), "beta2_pow": np.array([0.998])}
_EXTRAS: dict[str, Any] = {"moment2_max": POSITIVE[::-1].copy(), "master_param": SHAPE}
_SWITCHES = {"amsgrad": True, "multi_precision": True}


def _check_adam(
    param: Meta,
    alike: list[Meta],
    moment2_max: Meta | None,
    numbers: list[Meta],
    master_param: Meta | None,
    skip_update: Meta | None,
    multi_precision: bool,
    amsgrad: bool,
) -> None:
    check_update(param, [*alike, moment2_max], numbers, master_param, multi_precision)
    if amsgrad and moment2_max is None:
        raise ValueError("amsgrad needs moment2_max")
    if skip_update is not None and skip_update.size != 1:
        raise ValueError("skip_update must be one boolean")


def _step(
    param: Array,
    master: Array | None,
    grad: Any,
    moments: list[Array | None],
    lr: float,
    betas: tuple[float, float],
    powers: tuple[Array, Array],
    epsilon: float,
    *,
    decay: float = 0,
    lazy: bool = False,
    advance: bool,
) -> None:
    (beta1, beta2), (power1, power2) = map(float, betas), (power.item() for power in powers)
    if not (power1 < 1 and power2 < 1):
        raise ValueError("beta1_pow and beta2_pow must be below 1; they start at the betas themselves")
    state = [moment for moment in moments if moment is not None]
    numbers = beta1, 1 - beta1, beta2, 1 - beta2, lr / (1 - power1), 1 / math.sqrt(1 - power2), epsilon, 1 - lr * decay
    optim.update(updates.amsgrad if len(state) == 3 else updates.adam, param, master, grad, state, *numbers, lazy=lazy)
    if advance:
        powers[0].fill(power1 * beta1)
        powers[1].fill(power2 * beta2)


@op(
    spmd=_RULE,
    updates=_UPDATED,
    on_host=f"{_NUMBERS} skip_update",
    samples=[_PLAIN, _PLAIN | _EXTRAS | _SWITCHES | {"lazy_mode": True}],
)
def adam_(
    param: Meta,
    grad: Meta,
    learning_rate: Meta,
    moment1: Meta,
    moment2: Meta,
    moment2_max: Meta | None = None,
    *,
    beta1_pow: Meta,
    beta2_pow: Meta,
    master_param: Meta | None = None,
    skip_update: Meta | None = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lazy_mode: bool = False,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> None:
    """One Adam step, unless `skip_update`. With `lazy_mode`, rows that a sparse `grad` does not list stay as they are.

    The powers start at the betas themselves, and are advanced afterwards unless `use_global_beta_pow`.
    """
    alike, numbers = [grad, moment1, moment2], [learning_rate, beta1_pow, beta2_pow]
    _check_adam(param, alike, moment2_max, numbers, master_param, skip_update, multi_precision, amsgrad)


@dense_and_sparse(adam_)
def _(
    param: Array,
    grad: Any,
    learning_rate: Array,
    moment1: Array,
    moment2: Array,
    moment2_max: Array | None,
    beta1_pow: Array,
    beta2_pow: Array,
    master_param: Array | None,
    skip_update: Array | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    lazy_mode: bool,
    multi_precision: bool,
    use_global_beta_pow: bool,
    amsgrad: bool,
) -> None:
    if skip_update is None or not skip_update.item():
        master, moments = (
            master_param if multi_precision else None,
            [moment1, moment2, moment2_max if amsgrad else None],
        )
        numbers = learning_rate.item(), (beta1, beta2), (beta1_pow, beta2_pow), epsilon
        _step(param, master, grad, moments, *numbers, lazy=lazy_mode, advance=not use_global_beta_pow)


@op(
    spmd=_RULE,
    updates=_UPDATED,
    on_host=f"{_NUMBERS} skip_update",
    samples=[_PLAIN, _PLAIN | _EXTRAS | _SWITCHES | {"with_decay": True}],
)
def adamw_(
    param: Meta,
    grad: Meta,
    learning_rate: Meta,
    moment1: Meta,
    moment2: Meta,
    moment2_max: Meta | None = None,
    *,
    beta1_pow: Meta,
    beta2_pow: Meta,
    master_param: Meta | None = None,
    skip_update: Meta | None = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lr_ratio: float = 1,
    coeff: float = 0.01,
    with_decay: bool = False,
    lazy_mode: bool = False,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> None:
    """`adam_` at the rate `learning_rate * lr_ratio`, after shrinking `param` by that times `coeff` if `with_decay`.

    `grad` must be dense, so `lazy_mode` has no effect.
    """
    alike, numbers = [grad, moment1, moment2], [learning_rate, beta1_pow, beta2_pow]
    _check_adam(param, alike, moment2_max, numbers, master_param, skip_update, multi_precision, amsgrad)


@adamw_.kernel("cpu cuda", dtypes=STORED)
def _(
    param: Array,
    grad: Array,
    learning_rate: Array,
    moment1: Array,
    moment2: Array,
    moment2_max: Array | None,
    beta1_pow: Array,
    beta2_pow: Array,
    master_param: Array | None,
    skip_update: Array | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    lr_ratio: float,
    coeff: float,
    with_decay: bool,
    lazy_mode: bool,
    multi_precision: bool,
    use_global_beta_pow: bool,
    amsgrad: bool,
) -> None:
    if skip_update is None or not skip_update.item():
        master, moments = (
            master_param if multi_precision else None,
            [moment1, moment2, moment2_max if amsgrad else None],
        )
        numbers = learning_rate.item() * float(lr_ratio), (beta1, beta2), (beta1_pow, beta2_pow), epsilon
        _step(param, master, grad, moments, *numbers, decay=coeff * with_decay, advance=not use_global_beta_pow)


def _with_a_vector(sample: dict[str, Any]) -> dict[str, Any]:
    """Lists of the sample's tensors and of a smaller set."""
    second = {
        name: np.arange(1.0, 5) if x == SHAPE else x for name, x in sample.items() if isinstance(x, tuple | float)
    }
    return {name: [x, second[name] if name in second else x.ravel()[:4]] for name, x in sample.items()}


@op(
    spmd=Factors("..., ..., *, ..., ..., ..., *, *, ... ->", each="..."),
    updates=_UPDATED,
    on_host=_NUMBERS,
    samples=[_with_a_vector(_PLAIN), _with_a_vector(_PLAIN | _EXTRAS) | _SWITCHES | {"coeff": 0.5}],
)
def merged_adam_(
    param: list[Meta],
    grad: list[Meta],
    learning_rate: list[Meta],
    moment1: list[Meta],
    moment2: list[Meta],
    moment2_max: list[Meta] | None = None,
    *,
    beta1_pow: list[Meta],
    beta2_pow: list[Meta],
    master_param: list[Meta] | None = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
    coeff: float = 0,
) -> None:
    """`adam_` for each entry of the lists, which may differ in shape, dtype and layout. No tensor may recur.

    With `coeff`, it is `adamw_` with that decay.
    """
    lists = [grad, learning_rate, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param]
    if any(entries is not None and len(entries) != len(param) for entries in lists):
        raise ValueError("every list must have an entry for each param")
    for i, entry in enumerate(param):
        alike, numbers = [grad[i], moment1[i], moment2[i]], [learning_rate[i], beta1_pow[i], beta2_pow[i]]
        largest, master = (entries[i] if entries else None for entries in (moment2_max, master_param))
        _check_adam(entry, alike, largest, numbers, master, None, multi_precision, amsgrad)


@merged_adam_.kernel("cpu cuda", dtypes=STORED)
def _(
    param: list[Array],
    grad: list[Array],
    learning_rate: list[Array],
    moment1: list[Array],
    moment2: list[Array],
    moment2_max: Any,
    beta1_pow: list[Array],
    beta2_pow: list[Array],
    master_param: Any,
    beta1: float,
    beta2: float,
    epsilon: float,
    multi_precision: bool,
    use_global_beta_pow: bool,
    amsgrad: bool,
    coeff: float,
) -> None:
    for i, entry in enumerate(param):
        master = master_param[i] if multi_precision else None
        moments = [moment1[i], moment2[i], moment2_max[i] if amsgrad else None]
        numbers = learning_rate[i].item(), (beta1, beta2), (beta1_pow[i], beta2_pow[i]), epsilon
        _step(entry, master, grad[i], moments, *numbers, decay=coeff, advance=not use_global_beta_pow)


@op(
    spmd=Factors("..., ..., *, ..., ..., *, ... ->"),
    updates="param moment inf_norm master_param",
    on_host="learning_rate beta1_pow",
    samples=[
        (SHAPE, SHAPE, 0.1, SHAPE, POSITIVE, 0.81),
        (SHAPE, SHAPE, 0.1, SHAPE, POSITIVE, 0.81, SHAPE, 0.8, 0.9, 0.1, True),
    ],
)
def adamax_(
    param: Meta,
    grad: Meta,
    learning_rate: Meta,
    moment: Meta,
    inf_norm: Meta,
    beta1_pow: Meta,
    master_param: Meta | None = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    multi_precision: bool = False,
) -> None:
    """Adam with `inf_norm = max(abs(grad), beta2 * inf_norm + epsilon)` as divisor. The caller advances the power."""
    check_update(param, [grad, moment, inf_norm], [learning_rate, beta1_pow], master_param, multi_precision)


@adamax_.kernel("cpu cuda", dtypes=STORED)
def _(
    param: Array,
    grad: Array,
    learning_rate: Array,
    moment: Array,
    inf_norm: Array,
    beta1_pow: Array,
    master_param: Array | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    multi_precision: bool,
) -> None:
    if not (power := beta1_pow.item()) < 1:
        raise ValueError("beta1_pow must be below 1; it starts at beta1 itself")
    scalars = learning_rate.item() / (1 - power), beta1, 1 - beta1, beta2, epsilon
    optim.update(updates.adamax, param, master_param if multi_precision else None, grad, [moment, inf_norm], *scalars)


OPS = [adam_, adamw_, merged_adam_, adamax_]
