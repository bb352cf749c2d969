"""Fit a small network with custom_relu, under data and tensor parallelism.

    python train.py
    mpiexec -n 4 python train.py --tp 2     # the same losses, on a 2 by 2 mesh

The loss includes a penalty on the input gradient, so that double backward takes part.
"""

import argparse
from collections.abc import Iterator

import shardwise as sw
from shardwise import nn, optim
from shardwise.nn import functional as F


class Net(nn.Module):
    def __init__(self) -> None:
        self.up, self.down = nn.Linear(4, 30), nn.Linear(30, 1)

    def forward(self, x: sw.Tensor) -> sw.Tensor:
        return self.down(sw.ops.custom_relu(self.up(x)))


def train(mesh: sw.ProcessMesh | None, steps: int) -> Iterator[float]:
    sw.manual_seed(0)
    net = Net()
    if mesh is not None:
        sw.shard_layer(net, mesh, {"up.*": {"tp": sw.Shard(-1)}, "down.weight": {"tp": sw.Shard(0)}})
    optimizer = optim.AdamW(net.parameters(), lr=0.02)
    for _ in range(steps):
        x = sw.randn((50, 4), mesh=mesh, placements=mesh and {"dp": sw.Shard(0)}, requires_grad=True)
        y = net(x)
        (slope,) = sw.grad(y.sum(), x, create_graph=True)
        loss = F.mse_loss(y, x.detach().abs().sum(1, keepdims=True)) + 0.01 * slope.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tp", type=int, default=1, help="ranks that share the hidden layer; the rest share the batch")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    for step, loss in enumerate(train(sw.init_mesh(dp=-1, tp=arguments.tp), arguments.steps), start=1):
        if step % 20 == 0 and sw.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")
