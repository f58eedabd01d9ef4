"""Black-box helpers for the tests that pin hotseat's released names.

A failure in this directory means that a program written for a released version would break. The tests use only public
interfaces and share no code with the other tests, so internal changes never require an edit here. They allow additions,
and do not pin the wording of messages.
"""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

MIB = 1 << 20
GIB = 1 << 30
TIMEOUT_S = 30
HOTSEAT_COMMAND = [sys.executable, "-m", "hotseat.cli"]
FAKE_BACKEND = Path(__file__).with_name("fake_backend.py")
FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")

STATUS_FIELDS = {"devices", "limits", "models", "seats", "leases", "queue", "waiting"}
STATUS_ITEM_FIELDS = {
    "devices": {"name", "node", "capacity_bytes", "used_bytes", "taken_bytes"},
    "models": {
        *("state", "loads", "resident_bytes", "size_bytes", "leases", "waiting", "load_s", "expires_in_s", "reason")
    },
    "seats": {"id", "model", "state", "age_s", "node", "device_bytes", "leases", "held"},
    "leases": {"name", "models", "priority", "memory_bytes", "exclusive", "age_s", "paused"},
    "queue": {"name", "models", "priority", "place", "waited_s", "due", "reason"},
}

BATCH_SCRIPT = """
import contextlib, io, json, runpy, sys

results = []
for arguments in json.load(sys.stdin):
    sys.argv, stdout, stderr, exit_code = ["hotseat", *arguments], io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            runpy.run_module("hotseat.cli", run_name="__main__")
        except SystemExit as error:
            exit_code = error.code or 0
    results.append([exit_code, stdout.getvalue(), stderr.getvalue()])
print(json.dumps(results))
"""


def build_environment(**variables):
    excluded_prefixes = ("HOTSEAT_", "LLAMA_", "CUDA_")
    return {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)} | variables


def run_hotseat(*arguments, stdin=None, command=HOTSEAT_COMMAND, **variables):
    return subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin,
        env=build_environment(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )


def get_stdout(*arguments, **options):
    result = run_hotseat(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_batch(command_lines, **variables):
    """Run several `hotseat` commands in one interpreter, to save start-up time, and return the stdout of each."""
    stdin = json.dumps(command_lines, default=str)
    results = json.loads(get_stdout(stdin=stdin, command=[sys.executable, "-c", BATCH_SCRIPT], **variables))
    for arguments, (exit_code, _, stderr) in zip(command_lines, results, strict=True):
        assert exit_code == 0, (arguments, stderr)
    return [stdout for _, stdout, _ in results]


def wait_until(condition):
    """Return the first true result of `condition()`."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"The condition was still false after {TIMEOUT_S} s."
        time.sleep(0.005)
    return result


def assert_contains(actual, expected, path="value"):
    """Compare recursively. Dictionaries may have additional keys, and `...` matches any value."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{path} is {actual!r}, expected an object"
        for key, value in expected.items():
            assert key in actual, f"{path} has no key {key!r}, only {list(actual)}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), f"{path} is {actual!r}, expected {expected!r}"
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    elif expected is not ...:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"


def read_events(response):
    """Yield the JSON payload of each server-sent event."""
    assert response.headers["Content-Type"].startswith("text/event-stream")
    return (json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line.startswith("data:"))


def get_error(response):
    return response.status_code, response.json()["error"]["code"]


def find_free_port_range(port_count):
    """Return the first of `port_count` consecutive free ports, or None if this attempt found one in use."""
    with suppress(OSError, OverflowError), ExitStack() as stack:
        start_port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        for port in range(start_port + 1, start_port + port_count):
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
        return start_port
    return None


def build_model(directory, name, /, **settings):
    command = shlex.join([sys.executable, "-IS", str(FAKE_BACKEND)])
    return {
        "cmd": f"{command} ${{PORT}} {shlex.quote(str(directory / name))}",
        "proxy": "http://127.0.0.1:${PORT}",
        **settings,
    }


class Gateway:
    """A `hotseat serve` process, with its configuration, state and gate files in `directory`."""

    def __init__(self, directory, config, *arguments, **variables):
        self.directory = directory
        self._start_port = wait_until(lambda: find_free_port_range(len(config.get("models", ()))))
        self.write_config(config)
        self._log_path = directory / "gateway.log"
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                [*HOTSEAT_COMMAND, "serve", "--config", directory / "config.yaml", "--port", "0", *arguments],
                env=build_environment(HOTSEAT_STATE_DIR=str(directory), PYTHONUNBUFFERED="1", **variables),
                stdout=log_file,
                stderr=subprocess.STDOUT,
            )
        self.client = httpx.Client(timeout=TIMEOUT_S, trust_env=False)
        self.executor = ThreadPoolExecutor(8)

    def __enter__(self):
        try:
            self.url = wait_until(self._find_url)
        except BaseException:
            self.__exit__()
            raise
        self.client.base_url = self.url
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(TIMEOUT_S)
        finally:
            self.process.kill()
            self.executor.shutdown()
            self.client.close()

    def _find_url(self):
        log = self._log_path.read_text()
        assert self.process.poll() is None, log
        match = re.search(r"(http://127\.0\.0\.1:\d+)\D", log)
        return match and match[1]

    def write_config(self, config):
        (self.directory / "config.yaml").write_text(json.dumps({"startPort": self._start_port, **config}))

    def reload_config(self, config):
        self.write_config(config)
        self.process.send_signal(signal.SIGHUP)

    def send_chat(self, model, headers=None, **fields):
        return self.client.post("/v1/chat/completions", json={"model": model, **fields}, headers=headers)

    def submit_chat(self, model, headers=None, **fields):
        return self.executor.submit(self.send_chat, model, headers, **fields)

    def get_status(self):
        return self.client.get("/hotseat/status").json()

    def wait_for_model(self, model, **expected):
        wait_until(lambda: expected.items() <= self.get_status()["models"][model].items())

    def get_metric_families(self):
        return list(text_string_to_metric_families(self.client.get("/metrics").text))

    def get_metric(self, name, **labels):
        """The sum of the samples that have `labels`."""
        samples = (sample for family in self.get_metric_families() for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    @contextmanager
    def block_phase(self, model, phase):
        """Keep the fake backend of `model` in `phase` until the block ends."""
        gate_path = self.directory / f"{model}.{phase}"
        gate_path.touch()
        try:
            yield
        finally:
            gate_path.unlink()
