"""JAX's side of the workloads: two CPU devices in one process.

XLA needs static shapes, so `moe` gives every expert exactly its even share of rows and drops the rest: the same
matrix work as dropless routing, on an easier problem.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import measure
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from measure import EXPERTS, MOE_SIZES, RANKS, TOP_K, VOCABULARY, Figures

jax.config.update("jax_num_cpu_devices", RANKS)
mesh = Mesh(np.array(jax.devices()), ("x",))
REPLICATED = P()
rng = np.random.default_rng(0)


def normal(*shape: int, spec: P = REPLICATED, scale: float = 0.02) -> jax.Array:
    return jax.device_put(scale * rng.standard_normal(shape, np.float32), NamedSharding(mesh, spec))


def median_seconds(work: Callable[[], object], calls: int) -> float:
    return measure.median_seconds(work, calls, after=jax.block_until_ready)


def trainer(loss: Callable[..., jax.Array], params: Any) -> Callable[..., None]:
    def update(state: Any, *batch: Any) -> Any:
        p, m, v = state
        g = jax.grad(loss)(p, *batch)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        return jax.tree.map(lambda p, m, v: 0.99999 * p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), p, m, v), m, v

    state = params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params)
    compiled = jax.jit(update, donate_argnums=0, out_shardings=jax.tree.map(lambda a: a.sharding, state))

    def step(*batch: Any) -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, *batch))

    return step


def dispatch() -> Figures:
    a, b = normal(8, 8, spec=P("x")), normal(8, 8, spec=P("x"))
    return {"add_us": 1e6 * median_seconds(lambda: a + b, 2000)}


def tp_mlp() -> Figures:
    def loss(weights: Any, h: jax.Array) -> jax.Array:
        for up, down in weights:
            h = h + jax.nn.gelu(h @ up) @ down
        return (h * h).mean()

    width, hidden, blocks = measure.TP_WIDTH, measure.TP_HIDDEN, range(measure.TP_BLOCKS)
    step = trainer(
        loss, [(normal(width, hidden, spec=P(None, "x")), normal(hidden, width, spec=P("x"))) for _ in blocks]
    )
    x = normal(measure.TP_BATCH, width, scale=1.0)
    return {"step_ms": 1e3 * median_seconds(lambda: step(x), 10)}


def norm(x: jax.Array, p: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * (1 + p[0]) + p[1]


def experts(p: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    tokens = x.reshape(-1, x.shape[-1])
    room = len(tokens) * TOP_K // EXPERTS
    probs = jax.nn.softmax(tokens @ p["gate"])
    weight, choice = jax.lax.top_k(probs, TOP_K)
    chosen = jax.nn.one_hot(choice.ravel(), EXPERTS, dtype=jnp.int32)
    place = (chosen.cumsum(0) * chosen).sum(1) - 1
    slot = jnp.where(place < room, choice.ravel() * room + place, EXPERTS * room)
    rows = jnp.zeros((EXPERTS * room, x.shape[-1])).at[slot].set(tokens.repeat(TOP_K, 0), mode="drop")
    rows = jax.lax.all_to_all(rows.reshape(EXPERTS, room, -1), "x", 0, 1, tiled=True)
    rows = jax.nn.gelu(rows @ p["up"] + p["up_bias"]) @ p["down"] + p["down_bias"]
    rows = jax.lax.all_to_all(rows, "x", 1, 0, tiled=True).reshape(EXPERTS * room, -1)
    back = rows.at[slot].get(mode="fill", fill_value=0).reshape(len(tokens), TOP_K, -1)
    mixed = (back * (weight / weight.sum(-1, keepdims=True))[..., None]).sum(1)
    return mixed.reshape(x.shape), EXPERTS * (probs.mean(0) * chosen.mean(0)).sum()


def moe(size: str) -> Figures:
    width, heads, hidden, layers, context, batch = MOE_SIZES[size].values()

    def local_loss(p: Any, ids: jax.Array) -> jax.Array:
        x, balance = p["token"][ids[:, :-1]] + p["position"], 0.0
        for b in p["blocks"]:
            qkv = (norm(x, b["norm1"]) @ b["qkv"] + b["qkv_bias"]).reshape(len(x), context, 3, heads, -1)
            seen = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
            x = x + seen.reshape(x.shape) @ b["out"] + b["out_bias"]
            mixed, term = experts(b, norm(x, b["norm2"]))
            x, balance = x + mixed, balance + term
        scores = jax.nn.log_softmax(norm(x, p["norm"]) @ p["head"])
        return jax.lax.pmean(0.01 * balance - jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean(), "x")

    def block() -> dict[str, jax.Array]:
        shared = {
            "norm1": (2, width),
            "norm2": (2, width),
            "qkv": (width, 3 * width),
            "qkv_bias": (3 * width,),
            "out": (width, width),
            "out_bias": (width,),
            "gate": (width, EXPERTS),
        }
        split = {"up": (width, hidden), "up_bias": (1, hidden), "down": (hidden, width), "down_bias": (1, width)}
        return {k: normal(*s) for k, s in shared.items()} | {
            k: normal(EXPERTS, *s, spec=P("x")) for k, s in split.items()
        }

    params = {
        "token": normal(VOCABULARY, width, scale=1.0),
        "position": normal(context, width),
        "norm": normal(2, width),
        "head": normal(width, VOCABULARY),
        "blocks": [block() for _ in range(layers)],
    }
    specs = jax.tree.map(lambda a: a.sharding.spec, params)
    step = trainer(jax.shard_map(local_loss, mesh=mesh, in_specs=(specs, P("x")), out_specs=P()), params)
    calls = measure.MOE_STEPS_PER_ROUND[size]
    return {"step_ms": 1e3 * median_seconds(lambda: step(rng.integers(VOCABULARY, size=(batch, context + 1))), calls)}


if __name__ == "__main__":
    measure.emit(measure.chosen(dispatch, tp_mlp, moe)())
