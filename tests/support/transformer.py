"""One small transformer, and the placements that give each parallel style."""

import functools
from fnmatch import fnmatchcase

import numpy as np

import shardwise as sw
from shardwise import Shard, nn, optim
from shardwise.nn import functional as F

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS = 19, 48, 12, 10, 2
BATCHES = np.random.default_rng(0).integers(VOCABULARY, size=(3, 7, 6))

BATCH = {"dp": Shard(0), "ep": Shard(0), "sp": Shard(1)}
PARAMETERS = {
    "*.table.weight": {"tp": Shard(0)},
    "*.[qkv].weight": {"tp": Shard(1)},
    "*.[qkv].bias": {"tp": Shard(0)},
    "*.up.weight": {"tp": Shard(1)},
    "*.up.bias": {"tp": Shard(0)},
    "*.out.weight": {"tp": Shard(0)},
    "*.down.weight": {"tp": Shard(0)},
    "*.experts.*": {"ep": Shard(0)},
}


class Block(nn.Module):
    def __init__(self, experts):
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.moe = nn.MoE(WIDTH, HIDDEN, experts) if experts else None

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (layer(h).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for layer in (self.q, self.k, self.v))
        seen = F.scaled_dot_product_attention(F.rotary_embedding(q), F.rotary_embedding(k), v, is_causal=True)
        x = x + self.out(seen.swapaxes(1, 2).reshape(x.shape))
        x = x + self.down(F.gelu(self.up(self.norm2(x))))
        return x + self.moe(x)[0] if self.moe else x


class Lookup(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(VOCABULARY, WIDTH)

    def forward(self, ids):
        return self.table(ids)


class Head(nn.Module):
    def __init__(self, table):
        self.norm, self.table = nn.LayerNorm(WIDTH), table

    def forward(self, x):
        return self.norm(x) @ self.table.weight.T


def model(experts=5):
    sw.manual_seed(0)
    sw.set_default_dtype(np.float64)
    lookup = Lookup()
    return nn.Sequential(lookup, *(Block(experts) for _ in range(LAYERS)), Head(lookup.table))


def on(mesh, splits):
    return {axis: placement for axis, placement in splits.items() if axis in mesh.dim_names}


def placed(layer, mesh):
    """Parameters that have a mesh already, being shared with an earlier stage, stay there."""

    def shard(prefix, module, mesh):
        for name, parameter in list(vars(module).items()):
            if isinstance(parameter, nn.Parameter) and not parameter.is_dist():
                found = [s for pattern, s in PARAMETERS.items() if fnmatchcase(f".{prefix}.{name}", pattern)]
                setattr(module, name, sw.shard_tensor(parameter, mesh, on(mesh, found[0] if found else {})))

    return sw.shard_layer(layer, mesh, shard)


def batch(number, mesh=None):
    """Inputs and targets. Many labels are ignored, and all those of the first two samples."""
    ids, targets = BATCHES[number, :, :-1], np.where(BATCHES[number, :, 1:] < 4, -100, BATCHES[number, :, 1:])
    targets[:2] = -100
    return [sw.tensor(a) if mesh is None else sw.shard_tensor(a, mesh, on(mesh, BATCH)) for a in (ids, targets)]


def train(layer, backward, mesh=None, stage=None):
    """Each step's loss and gradient norm. The large eps keeps Adam from hiding a constant factor."""
    optimizer = sw.shard_optimizer(optim.AdamW(layer.parameters(), lr=0.02, eps=1e-3), stage)
    history = []
    for number in range(len(BATCHES)):
        loss = backward(*batch(number, mesh))
        history += [loss.item(), optim.clip_grad_norm_(layer.parameters(), 0.5).item()]
        optimizer.step()
        optimizer.zero_grad()
    return history


def in_one_pass(forward):
    def backward(ids, targets):
        loss = F.cross_entropy(forward(ids), targets)
        loss.backward()
        return loss

    return backward


@functools.cache
def one_process_history():
    layer = model()
    return train(layer, in_one_pass(layer))
