"""Configures the fake GPUs, and runs and queries a gateway that uses them."""

import json
import os
import shlex
import sys
from pathlib import Path

from tests.support.gateway import HOTSEAT, run_gateway

FAKE_GPU_DIRECTORY = Path(__file__).parent


class FakeGpus:
    """`mib`: their sizes. `ids`: true, hidden or foreign pids. `late_s`: how long memory outlives its process."""

    def __init__(self, directory, mib=(10_000,), **options):
        self.directory = directory / "gpus"
        self.directory.mkdir(exist_ok=True)
        (self.directory / "gpus.json").write_text(json.dumps({"mib": mib, **options}))

    def allocate_external(self, mib, gpu=0):
        """Allocate memory as another program would."""
        (self.directory / "temp").write_text(str(mib))
        (self.directory / "temp").replace(self.directory / f"{os.getpid()}.{gpu}")

    def build_environment(self):
        """Return the variables with which a Python process imports the fake NVML."""
        python_path = os.pathsep.join(filter(None, [str(FAKE_GPU_DIRECTORY), os.environ.get("PYTHONPATH")]))
        return {"FAKE_GPUS": str(self.directory), "PYTHONPATH": python_path}

    def run_gateway(self, models, env=None, program=HOTSEAT, **config):
        env = self.build_environment() | (env or {})
        return run_gateway(
            self.directory.parent, {"budget": "auto", "models": models, **config}, env=env, program=program
        )


def build_gpu_model(name, mib, *flags, **settings):
    command = shlex.join(
        map(str, [sys.executable, "-IS", FAKE_GPU_DIRECTORY / "server.py", *flags, "--name", name, "--mib", mib])
    )
    return {"cmd": command + " --port ${PORT}", **settings}


def get_status(gateway):
    return gateway.get("/hotseat/status").json()


def get_model_states(gateway):
    return {name: model["state"] for name, model in get_status(gateway)["models"].items()}


def get_size_mib(gateway, name):
    size_bytes = get_status(gateway)["models"][name]["size_bytes"]
    return None if size_bytes is None else size_bytes >> 20


def send_chats(gateway, *names, **fields):
    """Send one chat request to each model in order, and return the last response body."""
    for name in names:
        response = gateway.chat(name, **fields)
        assert response.status_code == 200, response.text
    return response.json()
