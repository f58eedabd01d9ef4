import pytest

from tests.compatibility.harness import Gateway, build_model, wait_until


@pytest.fixture(scope="session")
def shared_gateway(tmp_path_factory):
    """All models except `oversized` fit together, so no test depends on the eviction policy."""
    directory = tmp_path_factory.mktemp("gateway")
    model_settings = {
        "chat": {"memory": "600MiB", "slots": 1, "aliases": ["assistant"], "name": "Chat", "description": "A model"},
        "oversized": {"memory": "2GiB"},
        "limited": {"concurrencyLimit": 1},
        "slow": {"timeouts": {"responseHeader": 0.05}},
        "broken": {"cmd": "false ${PORT}"},
        "comfyui_auto": {"busy": False},
    }
    config = {
        "budget": {"cuda:0": "1GiB"},
        "ram": "8GiB",
        "limits": {"body": "1MiB", "waitingBodies": "1MiB", "queue": 2, "stall": 0.5},
        "profiles": {"away": {"description": "A profile", "pins": {"pinned": "chat"}}},
        "models": {
            name: build_model(directory, name, **{"memory": "50MiB", **settings})
            for name, settings in model_settings.items()
        },
    }
    with Gateway(directory, config, "--api-prefix", "/prefix") as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    """The shared gateway, with no lease and no queued request. Any model may be loaded."""
    wait_until(lambda: not ((status := shared_gateway.get_status())["leases"] or status["waiting"]))
    return shared_gateway
