import pytest

import hotseat
from tests.support.pools import TransitionLog


@pytest.fixture
def log():
    return TransitionLog()


@pytest.fixture
def pool(log):
    """Models a and b do not fit together; small fits beside either."""
    pool = hotseat.Pool(budget=10, device="cpu")
    log.add_model(pool, "a")
    log.add_model(pool, "b")
    log.add_model(pool, "small", memory=2)
    yield pool
    pool.close(timeout=30)
    assert pool.status().devices[0].used_bytes == 0
