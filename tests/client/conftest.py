import pytest

from tests.support.gateway import build_fake_model, run_gateway, wait_until

MODELS = {"big": build_fake_model("big", memory="6GiB"), "small": build_fake_model("small", memory="1GiB")}


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with run_gateway(tmp_path_factory.mktemp("gateway"), {"budget": "10GiB", "models": MODELS}) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.get_status = lambda: shared_gateway.get("/hotseat/status").json()
    yield shared_gateway
    wait_until(lambda: not any(shared_gateway.get_status()[key] for key in ("leases", "waiting")))
