"""The scalings of rotary embeddings, against transformers."""

import numpy as np
import pytest
from support.helpers import assert_close

import shardwise as sw
from shardwise import nn
from shardwise.nn import functional as F

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN,
        YARN | {"beta_fast": 4.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_scalings_equal_those_of_transformers(scaling):
    torch, llama = pytest.importorskip("torch"), pytest.importorskip("transformers.models.llama.modeling_llama")
    scaling = scaling | {"rope_theta": 500.0}
    config = llama.LlamaConfig(head_dim=16, max_position_embeddings=512, rope_parameters=dict(scaling))
    rng = np.random.default_rng(0)
    x, positions = rng.standard_normal((2, 3, 5, 16), np.float32), rng.integers(200, size=(2, 5))
    theirs = torch.tensor(x)
    angles = llama.LlamaRotaryEmbedding(config)(theirs, torch.tensor(positions))
    rope = nn.RotaryEmbedding(16, scaling=scaling)
    assert_close(
        rope.rotate(sw.tensor(x), rope(positions)), llama.apply_rotary_pos_emb(theirs, theirs, *angles)[0], 1e-4
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_linear_scaling_divides_the_positions(interleaved):
    x, positions = sw.randn((2, 3, 4, 6)), np.arange(8).reshape(2, 4)
    rope = nn.RotaryEmbedding(6, 50.0, {"type": "linear", "factor": 4}, interleaved).to("bfloat16")
    expected = F.rotary_embedding(x, positions[:, None] / 4, base=50, interleaved=interleaved)
    assert_close(rope.rotate(x, rope(positions)), expected, 1e-6)
    assert not rope.state_dict()
