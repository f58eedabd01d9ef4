"""Runs the tests in `isolated/`, which start Ray, in a network namespace of their own."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.ray_cluster import get_isolation_error, run_isolated


@pytest.mark.timeout(600)
@pytest.mark.skipif(not find_spec("ray"), reason="needs ray")
def test_on_a_real_cluster():
    if reason := get_isolation_error():
        pytest.skip(f"a loopback-only network namespace cannot be created here: {reason}")
    files = sorted(Path(__file__).with_name("isolated").glob("*_checks.py"))
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *files]
    process = run_isolated(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.returncode == 0, process.stdout
