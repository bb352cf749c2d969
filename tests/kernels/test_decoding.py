"""The experts' kernel for a step of generation, against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from shardwise.dist import Box
from shardwise.kernels.cpu import decoding

EXPERTS, FIRST, HELD, WIDTH, HIDDEN = 5, 1, 3, 19, 7


def decoded(x, choices, weights, up, down, gate):
    out, box = np.full_like(x, np.nan), Box((FIRST, 0, 0), up.shape, (EXPERTS, WIDTH, HIDDEN))
    decoding.decode_swiglu(x, choices, weights, up, down, gate, out, SimpleNamespace(up=box))
    return out


def operands(tokens, dtypes):
    rng = np.random.default_rng(tokens)
    x, weights = rng.normal(size=(tokens, WIDTH)).astype("f4"), rng.random((tokens, 3), "f4")
    up, down, gate = (rng.normal(size=(HELD, WIDTH, HIDDEN)).astype(dtype) for dtype in dtypes)
    return x, rng.integers(-1, EXPERTS, (tokens, 3)), weights, up, down.mT, gate


@pytest.mark.parametrize("dtypes", [[bfloat16] * 3, [bfloat16, np.float32, np.float16]], ids=["alike", "mixed"])
@pytest.mark.parametrize("tokens", [0, 1, 40])  # with 40, an expert has more rows than one product takes
def test_it_sums_the_experts_that_this_rank_holds_in_any_number_of_threads(tokens, dtypes, monkeypatch):
    x, choices, weights, *matrices = given = operands(tokens, dtypes)
    expected = np.zeros(x.shape)
    for expert, (up, down, gate) in enumerate(zip(*(m.astype(float) for m in matrices), strict=True), FIRST):
        hidden = (x @ up) * (x @ gate) / (1 + np.exp(-x @ gate))
        expected += (weights * (choices == expert)).sum(1, keepdims=True) * (hidden @ down)
    alone = decoded(*given)
    np.testing.assert_allclose(alone, expected, rtol=1e-4, atol=1e-4)
    monkeypatch.setattr(decoding, "SMALLEST_SHARE", 1)
    monkeypatch.setattr(decoding, "thread_count", lambda: 3)
    np.testing.assert_array_equal(decoded(*given), alone)


@pytest.mark.parametrize("wrong", [-2, EXPERTS])
def test_an_id_out_of_range(wrong):
    x, choices, *others = operands(2, [bfloat16] * 3)
    choices[1, 2] = wrong
    with pytest.raises(IndexError, match="must be below 5"):
        decoded(x, choices, *others)
