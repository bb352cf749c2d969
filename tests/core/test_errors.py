"""Bad input gets an error that names the op and its operands."""

import numpy as np
import pytest
from support.helpers import line

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, optim
from shardwise.core import composite
from shardwise.nn import functional as F

X, IDS = sw.ones((3, 4)), sw.tensor([0, 1, 2])
GRID = sw.ProcessMesh([[0]], ["dp", "tp"])

CASES = {
    r"add\(x=float32\[3, 4\], y=float32\[3\]\).*broadcast": lambda: X + sw.ones(3),
    r"add\(x=float32\[3, 4\], y='a'\)": lambda: X + "a",
    r"add\(x=float32\[3, 4\]\): y must be a tensor": lambda: X + None,
    r"add\(x, y\): missing a required argument": lambda: sw.ops.add(X),
    r"add\(x, y\): .*unexpected keyword": lambda: sw.ops.add(X, X, z=1),
    r"add\(.*300\).*uint8": lambda: sw.ones(1, dtype="uint8") + 300,
    r"power\(.*negative power": lambda: IDS**-1,
    r"matmul\(x=float32\[3, 4\], y=float32\[3, 4\]\): the inner lengths 4 and 3": lambda: X @ X,
    r"mean\(x=float32\[3, 4\], axis=2.*out of bounds": lambda: X.mean(2),
    r"sum\(.*repeated axis": lambda: X.sum((0, -2)),
    r"max\(x=float32\[0\].*no elements": lambda: sw.ones(0).max(),
    r"reshape\(x=float32\[3, 4\], shape=\(5, -1\)\).*12 elements": lambda: X.reshape(5, -1),
    r"transpose\(.*swapaxes": lambda: sw.ones((1, 2, 3)).transpose(1, 2),
    r"getitem\(.*index 3 is out of range": lambda: X[3],
    r"getitem\(.*at most the tensor's 2": lambda: X[0, 0, 0],
    r"getitem\(.*arrays of integers or booleans": lambda: X[[0.5]],
    r"concat\(.*differ along axis 0 only": lambda: sw.concat([X, X.T]),
    r"concat\(.*at least one tensor": lambda: sw.concat([]),
    r"split\(.*no 3 equal parts": lambda: sw.split(X, 3, 1),
    r"topk\(.*k=5.*between 0 and": lambda: X.topk(5),
    r"take_along_axis\(.*index 4 is out of range": lambda: sw.take_along_axis(X, [[4]]),
    r"embedding\(ids=int64\[1\], weight=float32\[3, 4\], sparse=False\): id 3 is out of range": lambda: F.embedding(
        sw.tensor([3]), X
    ),
    r"embedding\(.*id -1 is out of range": lambda: F.embedding([-1], X),
    r"embedding\(.*id 18446744073709551615 is": lambda: F.embedding(np.uint64([2**64 - 1]), X),
    r"embedding\(.*ids must be integers": lambda: F.embedding(X, X),
    r"cross_entropy\(logits=float32\[3, 4\], targets=int64\[3\].*label 4 is": lambda: F.cross_entropy(X, IDS + 2),
    r"cross_entropy\(.*label -1 is out of range": lambda: F.cross_entropy(X, IDS - 1),
    r"cross_entropy\(.*classes last": lambda: F.cross_entropy(X.T, IDS),
    r"layer_norm\(.*weight=float32\[3\]": lambda: F.layer_norm(X, sw.ones(3)),
    r"linear\(x=float64\[3, 4\].*one dtype": lambda: nn.Linear(4, 2)(X.astype("float64")),
    r"softmax\(x=int64\[3\].*no kernel for cpu int64.*cpu cuda float32 float64": lambda: F.softmax(IDS),
    r"gelu\(.*approximate must be": lambda: F.gelu(X, "fast"),
    r"scaled_dot_product_attention\(q=.*v must match": lambda: F.scaled_dot_product_attention(X, X, X[:2]),
    r"dropout\(.*between 0 and 1": lambda: F.dropout(X, 2),
    r"MoE\(x=float32\[3, 4\].*\[\.\.\., 5\]": lambda: nn.MoE(5, 2, 2)(X),
    r"MoE\(num_experts=2, top_k=3\): .*lower it": lambda: nn.MoE(5, 2, 2, top_k=3),
    r"Linear: n_out must be a positive integer": lambda: nn.Linear(3, 0),
    r"tensor\(.*complex64": lambda: sw.tensor(np.ones(1, np.complex64)),
    r"tensor\(.*'cpu' or 'cuda'": lambda: sw.tensor(1, device="cuda:1"),
    r"tensor\(.*cannot have a gradient": lambda: sw.tensor(1, requires_grad=True),
    r"zeros\(shape=\(2, -1\)": lambda: sw.zeros((2, -1)),
    r"zeros\(.*under 2\*\*60 elements": lambda: sw.zeros((2**40, 2**40)),
    r"randn\(.*no kernel for cpu int64": lambda: sw.randn(2, dtype=int),
    r"item\(float32\[3, 4\]\)": lambda: X.item(),
    r"assign\(.*shape \(3, 4\)": lambda: X.assign(X.T),
    r"backward\(.*one element": lambda: (sw.ones(2, requires_grad=True) * 2).backward(),
    r"backward\(.*no gradient leads": lambda: X.sum().backward(),
    r"shard_tensor\(.*1 placement\(s\) for the 2 mesh axes": lambda: sw.shard_tensor(X, GRID, [Shard(0)]),
    r"shard_tensor\(.*Shard\(dim=2\) names no dimension": lambda: sw.shard_tensor(X, line(), [Shard(2)]),
    r"shard_tensor\(.*no axis 'ep'": lambda: sw.shard_tensor(X, GRID, {"ep": Shard(0)}),
    r"shard_tensor\(.*placements must be a list": lambda: sw.shard_tensor(X, line(), [Replicate]),
    r"shard_tensor\(.*mpiexec -n 2": lambda: sw.shard_tensor(X, sw.ProcessMesh([0, 1])),
    r"shard_tensor\(.*mesh must be a ProcessMesh": lambda: sw.shard_tensor(X),
    r"shard_tensor\(.*one entry for each": lambda: sw.shard_tensor(X, dist_attr=sw.DistAttr(GRID, ["dp"])),
    r"shard_tensor\(.*booleans": lambda: sw.shard_tensor([True], line(), [Partial()]),
    r"reshard\(x=float32\[3, 4\].*3 placement": lambda: sw.reshard(X, GRID, [Replicate()] * 3),
    r"add\(.*different meshes": lambda: sw.shard_tensor(X, line()) + sw.shard_tensor(X, GRID),
    r"add\(.*per rank.*dtensor_from_local": lambda: sw.shard_tensor(X, line()).to_local() * 2 + sw.ones(4, mesh=line()),
    r"DistAttr.*at most once": lambda: sw.DistAttr(GRID, ["dp", "dp"]),
    r"ProcessMesh.*distinct integers": lambda: sw.ProcessMesh([0, 0]),
    r"ProcessMesh.*rectangular": lambda: sw.ProcessMesh([[0], [1, 2]]),
    r"ProcessMesh.*dim_names": lambda: sw.ProcessMesh([0], ["a", "b"]),
    r"init_mesh\(dp=-1, tp=2\).*1 rank": lambda: sw.init_mesh(dp=-1, tp=2),
    r"shard_layer.*'\*\.expert\.\*' matches no parameter": lambda: sw.shard_layer(
        nn.MoE(2, 2, 2), line(), {"*.expert.*": [Shard(0)]}
    ),
    r"AdamW\(\): lr must be": lambda: optim.AdamW([X], lr=float("nan")),
    r"getitem\(.*mask of shape \(4,\) does not fit": lambda: X[X[0] > 0],
    r"getitem\(.*index 4 is out of range": lambda: X[:, IDS + 2],
    r"bitwise_and\(x=float32.*not defined for these dtypes": lambda: X & X,
    r"einsum\(.*labelled 'j' have the lengths 4 and 3": lambda: sw.einsum("ij,jk", X, X),
    r"einsum\(.*a letter for each of its dimensions": lambda: sw.einsum("i", X),
    r"einsum\(.*letters once": lambda: sw.einsum("ij->k", X),
    r"bincount\(.*2\*\*28": lambda: sw.bincount([10**12]),
    r"bincount\(.*between 0": lambda: sw.bincount([-1]),
    r"one_hot\(.*label 2 is out of range": lambda: sw.one_hot(IDS, 2),
    r"pad\(.*none negative": lambda: sw.pad(X, -1),
    r"norm\(.*along two": lambda: sw.norm(X, 2),
    r"scatter_add\(.*index 4 is out of range": lambda: sw.scatter_add(X, [[4]], 1.0),
    r"index_add\(.*integers if the values are": lambda: sw.index_add(IDS, [0], 0.5),
    r"randint\(.*below high": lambda: sw.randint(3, 3, 1),
    r"rotary_embedding\(.*even d": lambda: F.rotary_embedding(X.T),
    r"scaled_dot_product_attention\(.*attn_mask must broadcast": lambda: F.scaled_dot_product_attention(
        X, X, X, attn_mask=X
    ),
    r"SGD\(\).*at least one parameter": lambda: optim.SGD([], lr=1),
    r"SGD\(\).*only leaf": lambda: optim.SGD([sw.ones(1, requires_grad=True) * 2], lr=1),
    r"sgd_\(param=float32\[3, 4\].*parameter's shape": lambda: sw.ops.sgd_(X, 0.1, X.T),
}


@pytest.mark.parametrize("message", CASES)
def test_message(message):
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError), match=f"^{message}"):
        CASES[message]()
    assert X.tolist() == [[1] * 4] * 3


def test_an_error_of_the_users_own_class_keeps_its_class_and_its_cause():
    class TooLong(ValueError):
        pass

    @composite()
    def picky(x: sw.Tensor) -> sw.Tensor:
        raise TooLong("shorten it", 4) from KeyError("limit")

    with pytest.raises(TooLong) as caught:
        picky(X)
    assert caught.value.args == ("shorten it", 4)
    assert caught.value.__notes__ == ["in picky(x=float32[3, 4])"]
    assert isinstance(caught.value.__cause__, KeyError)
