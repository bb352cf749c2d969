import pytest

import shardwise as sw


@pytest.fixture(autouse=True)
def fresh_state():
    sw.manual_seed(0)
    yield
    sw.set_default_dtype("float32")
