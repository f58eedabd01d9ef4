"""Unread stdout and stderr do not block the gateway."""

import os
import re
import subprocess
import sys

import pytest

from hotseat.gateway.console import MAX_PENDING_BYTES, BackgroundWriter
from tests.support.gateway import RunningGateway, run_gateway, wait_until

# Each request to /health writes more than a pipe holds, to the log and through a library's logger.
VERBOSE_GATEWAY = """
import logging
from hotseat.cli import main
from hotseat.gateway.state import Gateway
def write_logs(_):
    for name in ("hotseat", "library"):
        logging.getLogger(name).warning("x" * 200_000)
Gateway.check_not_shutting_down = write_logs
main()
"""
LEAKING_GATEWAY = """
import logging
from hotseat.cli import main
from hotseat.gateway.state import Gateway
def write_log(gateway):
    logging.getLogger("library").error("the-first-secret %s end of keys", *gateway.config.api_keys)
Gateway.check_not_shutting_down = write_log
main()
"""


@pytest.mark.parametrize("is_blocking", [True, False])
def test_excess_output_is_replaced_by_a_notice(is_blocking):
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, is_blocking)
    line, line_count = b"x" * 1023 + b"\n", 8 * MAX_PENDING_BYTES // 1024
    with os.fdopen(read_descriptor, "rb") as pipe, BackgroundWriter(write_descriptor, "stdout") as writer:
        for _ in range(line_count):
            writer.write(line)
        read_count = dropped_count = 0
        while read_count + dropped_count < line_count:
            if (received := pipe.readline()) == line:
                read_count += 1
            else:
                dropped_count += int(re.fullmatch(rb"hotseat: dropped (\d+) lines, because stdout .*\n", received)[1])
        assert read_count + dropped_count == line_count
        assert read_count * len(line) < 3 * MAX_PENDING_BYTES
        writer.write(b"resumed\n")
        assert pipe.readline() == b"resumed\n"
    os.close(write_descriptor)


def test_gateway_serves_and_exits_while_its_output_is_unread(tmp_path):
    gateway = RunningGateway(tmp_path)
    (tmp_path / "output.log").touch()
    command = [sys.executable, "-c", VERBOSE_GATEWAY, "serve", "--port", str(gateway.port)]
    with subprocess.Popen(command, env=gateway.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as gateway.process:
        try:
            wait_until(gateway.is_listening)
            with gateway.client:
                assert all(gateway.get("/health", timeout=10).is_success for _ in range(3))
            gateway.process.terminate()
            assert gateway.process.wait(20) == 0
        finally:
            gateway.process.kill()


def test_secrets_are_redacted_from_the_output_of_libraries(tmp_path):
    program = [sys.executable, "-c", LEAKING_GATEWAY]
    with run_gateway(tmp_path, {"apiKeys": ["the-first-secret"]}, program=program) as gateway:
        gateway.write_config({"apiKeys": ["the-second-secret"]})
        gateway.get("/models?reload=1", headers={"x-api-key": "the-first-secret"}).raise_for_status()
        gateway.get("/health").raise_for_status()
        wait_until(lambda: "end of keys" in gateway.read_output())
        assert "*** *** end of keys" in gateway.read_output()
