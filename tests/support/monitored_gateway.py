"""A gateway with an API key and a fixed set of models, shared by the tests of the commands and of their routes."""

import contextlib

from tests.support.gateway import build_fake_model, run_gateway

API_KEY = "sk-observability"
SPECIAL_NAME = "org/special name?#&\x1b[2J"  # with URL delimiters and a terminal escape sequence
CONFIG = {
    "budget": "24GiB",
    "apiKeys": [API_KEY],
    "models": {
        "chat": build_fake_model("chat", memory="10GiB", aliases=["gpt"]),
        "coder": build_fake_model("coder", memory="18GiB"),
        "slow": build_fake_model("slow", "--load-s", 1.5, memory="1GiB"),
        "broken": build_fake_model("broken", "--fail", "unknown flag --oops", memory="1GiB"),
        SPECIAL_NAME: build_fake_model("special", memory="1GiB"),
    },
}


@contextlib.contextmanager
def run_monitored_gateway(directory):
    with run_gateway(directory, CONFIG) as gateway:
        gateway.client.headers["Authorization"] = f"Bearer {API_KEY}"
        yield gateway


def open_long_stream(gateway, model):
    """Return a context manager that keeps `model` busy until it exits."""
    body = {"model": model, "stream": True, "work_s": 600, "chunks": 6000}
    return gateway.client.stream("POST", "/v1/chat/completions", json=body)


def get_status(gateway):
    return gateway.get("/hotseat/status").json()
