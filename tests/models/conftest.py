import pytest
from support.tiny_configs import tiny_config

from shardwise import models


@pytest.fixture
def tiny():
    """Makes a model whose weights are large enough for every layer to matter."""

    def make(family="granitemoe", mesh=None, dtype=None, **changes):
        config = tiny_config(family, initializer_range=0.2, **changes)
        return models.from_config(config, mesh=mesh, dtype=dtype).eval()

    return make
