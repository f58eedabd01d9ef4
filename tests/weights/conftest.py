import pytest


@pytest.fixture
def device():
    """tests/gpu runs the same tests on CUDA."""
    return "cpu"
