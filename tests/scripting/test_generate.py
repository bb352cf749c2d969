import numpy as np
import pytest
from support.helpers import line

import shardwise as sw
from shardwise import scripting


@pytest.mark.ranks
def test_at_temperature_0_each_token_is_the_likeliest_given_the_context():
    def sum_so_far(ids):
        assert not sw.is_grad_enabled()
        return sw.shard_tensor(np.eye(10)[ids.numpy().cumsum(1) % 10], line(), [sw.Shard(2)])

    assert scripting.generate(sum_so_far, [1], 8, context=2, temperature=0) == [1, 2, 3, 5, 8, 3, 1, 4]


@pytest.mark.parametrize(("temperature", "expected"), [(1, [0.25, 0, 0.75]), (0.5, [0.1, 0, 0.9])])
def test_draws_follow_the_softmax_and_the_seed(temperature, expected):
    logits = sw.tensor([[[0, -np.inf, np.log(3)]]])

    def drawn(count, seed):
        return scripting.generate(lambda ids: logits, [0], count, context=1, temperature=temperature, seed=seed)

    np.testing.assert_allclose(np.bincount(drawn(2000, 0)) / 2000, expected, atol=0.03)
    assert drawn(50, 1) == drawn(50, 1) != drawn(50, 2)


@pytest.mark.parametrize(
    ("prompt", "context", "temperature"), [([], 1, 1), ([0], 0, 1), ([0], 1, -1), ([0], 1, np.nan)]
)
def test_bad_arguments(prompt, context, temperature):
    with pytest.raises(ValueError, match=r"^generate: the prompt needs"):
        scripting.generate(sw.zeros_like, prompt, 1, context=context, temperature=temperature)
