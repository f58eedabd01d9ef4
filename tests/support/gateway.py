"""Starts a real `hotseat serve` in front of fake model servers."""

import contextlib
import http.client
import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

FAKE_SERVER = Path(__file__).with_name("fake_server.py")
HOTSEAT = [sys.executable, "-m", "hotseat.cli"]
# The same command with shorter fixed timeouts, for tests that must wait for them to expire.
HOTSEAT_WITH_SHORT_TIMEOUTS = [
    sys.executable,
    "-c",
    "from hotseat.gateway import idle_detector, response_stream\n"
    "response_stream.FIRST_KEEP_ALIVE_S = idle_detector.IDLE_TIMEOUT_S = 1\n"
    "idle_detector.RESPONSE_TIMEOUT_S = 1.5; from hotseat.cli import main; main()",
]


def find_free_port():
    """Return a port below the ephemeral range, so that no outgoing connection takes it."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"the condition is still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def is_process_running(pid):
    try:
        process = psutil.Process(pid)  # the main thread of a killed process may exit before its other threads
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def create_certificate(directory):
    """Return the paths of a new self-signed certificate for 127.0.0.1 and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert, key = directory / "cert.pem", directory / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return cert, key


def build_fake_model(name, *flags, **settings):
    """Return the configuration entry of a model that runs the fake server with `flags`."""
    command = shlex.join(map(str, [sys.executable, "-IS", FAKE_SERVER, "--name", name, *flags]))
    return {"cmd": command + " --port ${PORT}", **settings}


class RunningGateway:
    def __init__(self, directory, port=None):
        """If `port` is given, the model servers use the ports that follow it."""
        self.directory = Path(directory)
        self.config_path = self.directory / "config.yaml"
        self.env = os.environ | {
            "FAKE_SERVER_EVENTS": f"{directory}/events.jsonl",
            "HOTSEAT_STATE_DIR": f"{directory}/state",
        }
        self.port = port or find_free_port()
        self.start_port = port + 1 if port else find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(base_url=self.url, timeout=90, trust_env=False, verify=False, limits=limits)
        self.get = self.client.get

    def post(self, path, json=None, **options):
        return self.client.post(path, json=json, **options)

    def chat(self, model, headers=None, **fields):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}], **fields}
        return self.post("/v1/chat/completions", body, headers=headers)

    def send_request(self, model, path="/v1/chat/completions", headers=None, **fields):
        """Send a request, and return the connection without reading the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)
        connection.request("POST", path, json.dumps({"model": model, **fields}), headers or {})
        return connection

    def get_states(self):
        return {entry["model"]: entry["state"] for entry in self.get("/running").json()["running"]}

    def read_output(self):
        return (self.directory / "output.log").read_text()

    def read_events(self):
        path = self.directory / "events.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def list_event_models(self, kind):
        """Return the model name of each fake server event of this kind, in order."""
        return [event["model"] for event in self.read_events() if event["event"] == kind]

    def write_config(self, config):
        """Replace the configuration file atomically, as editors do."""
        temporary_path = self.directory / "config.tmp"
        text = config if isinstance(config, str) else json.dumps({"startPort": self.start_port, **config})
        temporary_path.write_text(text)
        temporary_path.replace(self.config_path)

    def is_listening(self):
        assert self.process.poll() is None, self.read_output()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    @contextlib.contextmanager
    def run_process(self, *arguments, env=None, program=HOTSEAT):
        with (self.directory / "output.log").open("w") as output:
            command = [*program, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=self.env | (env or {}))
        try:
            wait_until(self.is_listening)
            yield self
        except BaseException:
            print(self.read_output()[-5000:])
            raise
        finally:
            self.client.close()
            self.process.terminate()
            try:
                self.process.wait(30)
            finally:
                self.process.kill()
        assert "Traceback" not in self.read_output(), self.read_output()


def run_gateway(directory, config, *flags, **options):
    """Return a context manager that runs a gateway. If `config` is None, `flags` must name the models."""
    gateway = RunningGateway(directory)
    if config is not None:
        gateway.write_config(config)
        flags = ("--config", gateway.config_path, *flags)
    return gateway.run_process("serve", "--listen", f"127.0.0.1:{gateway.port}", *flags, **options)
