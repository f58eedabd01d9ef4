"""`hotseat service`, with a fake systemctl."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from hotseat.cli.service import format_unit
from tests.support.gateway import HOTSEAT


@pytest.fixture
def run_service(tmp_path):
    (tmp_path / "systemctl").write_text(f'#!/bin/sh\necho "$*" >> {shlex.quote(str(tmp_path))}/calls')
    (tmp_path / "systemctl").chmod(0o755)
    variables = {"PATH": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path), "OLLAMA_MODELS": "/data", "OTHER": "secret"}

    def run_service(*arguments):
        command = [*HOTSEAT, "service", *arguments]
        return subprocess.run(command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True)

    return run_service


def test_unit_is_installed_started_and_removed(run_service, tmp_path):
    unit_path = tmp_path / "systemd/user/hotseat.service"
    assert run_service("install", "--port", "11434").returncode == 0
    lines = unit_path.read_text().splitlines()
    assert any(line.startswith("ExecStart=") and line.endswith('"serve" "--port" "11434"') for line in lines)
    assert {'Environment="OLLAMA_MODELS=/data"', f"WorkingDirectory={tmp_path}"} <= set(lines)
    assert ("secret" in unit_path.read_text(), unit_path.stat().st_mode & 0o777) == (False, 0o600)
    assert run_service("uninstall").returncode == 0
    assert not unit_path.exists()
    calls = [line.split()[1] for line in (tmp_path / "calls").read_text().splitlines()]
    assert calls == ["daemon-reload", "enable", "restart", "disable", "daemon-reload"]


def test_invalid_arguments_and_a_handwritten_unit_change_nothing(run_service, tmp_path):
    unit_path = tmp_path / "systemd/user/hotseat.service"
    assert "--budget" in run_service("install", "--budget", "much").stderr
    unit_path.parent.mkdir(parents=True)
    unit_path.write_text("[Unit]")
    assert "was not written by" in run_service("install").stderr
    assert (unit_path.read_text(), (tmp_path / "calls").exists()) == ("[Unit]", False)


def test_unit_quotes_its_values():
    lines = format_unit(["a b", '"$HOME%h\n'], Path("/100%"), {"A": "$1\\"}).splitlines()
    expected_lines = {r'ExecStart="a b" "\x22$$HOME%%h\x0a"', "WorkingDirectory=/100%%", r'Environment="A=$1\x5c"'}
    assert expected_lines <= set(lines)
