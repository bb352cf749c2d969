"""These run on a GPU, or in numba's simulator, where kernels/test_cuda.py starts them; alone, or under mpiexec."""

import pytest

from shardwise.dist import devices
from shardwise.testing._devices import has_cuda


@pytest.fixture(autouse=True)
def needs_cuda():
    if not has_cuda():
        pytest.skip("needs a GPU, or NUMBA_ENABLE_CUDASIM=1")


@pytest.fixture
def simulator():
    if not devices.cuda().__name__.endswith("simulated"):
        pytest.skip("needs the simulator")
    return devices.cuda()
